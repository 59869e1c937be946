"""Device tensors: safeproc beside broadcast_object_list and a loop of dist.broadcast.

With fewer GPUs than ranks, the ranks share them and NCCL goes over TCP, which says little about
speed. `--device cpu` only checks that the benchmark works.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from payloads import MIB, with_torch
from report import duration, in_turns, table

from safeproc.broadcast import broadcast_into, broadcast_object, receive_weights, send_weights

PAYLOADS = {  # how many tensors, and the bytes in each
    "batch: 8 of 2 KiB": (8, 2048),
    "1,000 of 16 KiB": (1000, 16384),
    "one of 16 MiB": (1, 16 * MIB),
    "weights: 64 of 4 MiB": (64, 4 * MIB),
}


def tensor_by_tensor(tensors):
    for tensor in tensors.values():
        dist.broadcast(tensor, 0)
    return tensors


def weight_update(tensors):
    (receive_weights if dist.get_rank() else send_weights)(tensors)
    return tensors


WAYS = {
    "broadcast_object": broadcast_object,
    "broadcast_object_list": lambda tensors: with_torch(tensors, 0),
    "broadcast_into": broadcast_into,
    "send_weights": weight_update,
    "dist.broadcast loop": tensor_by_tensor,
}


def measure(way, tensors, device, repeats):
    """Until the slowest rank has the values on its device."""
    times = []
    for step in range(1, repeats + 2):
        for tensor in tensors.values():
            tensor.fill_(step if dist.get_rank() == 0 else 0)
        torch.get_device_module(device).synchronize()
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        # torch's receivers get the sender's device, so the move is part of their cost.
        received = [tensor.to(device) for tensor in way(tensors).values()]
        torch.get_device_module(device).synchronize()
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        times.append(seconds.item())
        assert received[0][0] == received[-1][-1] == step
    return statistics.median(times[1:])


def run(rank, options, meeting):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device, backend, where = torch.device("cpu"), "gloo", "the CPU"
    if options.device == "cuda":
        count = torch.cuda.device_count()
        if count < options.ranks:
            os.environ["NCCL_HOSTID"] = f"host{rank}"
        torch.cuda.set_device(device := torch.device("cuda", rank % count))
        backend = "cpu:gloo,cuda:nccl"
        where = f"{min(count, options.ranks)} x {torch.cuda.get_device_name()}"
    dist.init_process_group(backend, meeting, rank=rank, world_size=options.ranks)
    rows = []
    for name, (count, size) in PAYLOADS.items():
        make = functools.partial(torch.empty, size // 2, dtype=torch.bfloat16, device=device)
        given = {f"layer{n}": make() for n in range(count)}, device, options.repeats
        measurements = {way: functools.partial(measure, f, *given) for way, f in WAYS.items()}
        ours, torchs, *in_place = in_turns(measurements, rounds=options.rounds).values()
        cells = duration(ours), duration(torchs), f"{torchs / ours:.1f}x"
        rows.append([name, *cells, *map(duration, in_place), f"{in_place[2] / in_place[1]:.1f}x"])
    if rank == 0:
        names = list(WAYS)
        header = ["tensors", *names[:2], "faster by", *names[2:], "faster by"]
        table(f"{options.ranks} ranks on {where}", header, rows)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device; --device cpu checks the benchmark itself")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, f"file://{folder}/store"), options.ranks)


if __name__ == "__main__":
    main()
