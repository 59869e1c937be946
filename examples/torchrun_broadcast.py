"""Rank 0 trains a step and updates the others' weights; they all report back.

    torchrun --nproc-per-node 2 examples/torchrun_broadcast.py

With a GPU for each rank the weights go from device to device. Otherwise it runs on the CPU.
"""

import torch
import torch.distributed as dist

import safeproc
from safeproc import broadcast


def main():
    worker = safeproc.bootstrap(seed=0)  # device, threads and process group, from torchrun
    transport = broadcast.auto_transport()
    # Each rank has a random stream of its own, so the models start out different.
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 8))
    model.to(worker.device)

    for step in range(3):
        batch = None
        if worker.rank == 0:
            batch = {"step": step, "inputs": torch.randn(4, 256, device=worker.device)}
            model.zero_grad()
            model(batch["inputs"]).square().mean().backward()
            for weight in model.parameters():
                weight.detach().sub_(weight.grad, alpha=0.01)

        broadcast.broadcast_into(model)  # in place
        batch = broadcast.broadcast_object(batch)  # its tensors land on this rank's device
        losses = broadcast.gather_object(model(batch["inputs"]).square().mean().item())
        if worker.rank == 0:
            shown = " ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"step {step} on {worker.device.type} over {transport}, each rank's loss: {shown}"
            )

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
