"""Device tensors: safeproc beside broadcast_object_list, a loop of dist.broadcast, and a raw one.

It runs from a checkout with nothing installed. With fewer GPUs than ranks, the ranks share them and
NCCL goes over TCP. `--device cpu` only checks that the benchmark works.
"""

import argparse
import functools
import os
import pathlib
import statistics
import sys
import tempfile
import time

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "src"))

import torch
import torch.distributed as dist
from payloads import MIB, with_torch
from report import duration, in_turns, table

from safeproc.broadcast import _gloo_at as gloo_at, broadcast_object, receive_weights, send_weights

PAYLOADS = {  # how many tensors, and the bytes in each
    "batch: 8 of 2 KiB": (8, 2048),
    "1,000 of 16 KiB": (1000, 16384),
    "one of 16 MiB": (1, 16 * MIB),
    "1 GiB of weights: 64 of 16 MiB": (64, 16 * MIB),
}
PAUSE_SECONDS = 0.02
AIM = 0.95  # of the raw broadcast's speed, for the weights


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
    "send_weights": weight_update,
    "dist.broadcast loop": tensor_by_tensor,
}


def measure(way, tensors, device, repeats):
    """Until the slowest rank has the values on its device."""
    times = []
    for step in range(1, repeats + 1):
        for tensor in tensors.values():
            tensor.fill_(step if dist.get_rank() == 0 else 0)
        torch.get_device_module(device).synchronize()
        time.sleep(PAUSE_SECONDS)
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        # torch's receivers get the sender's device, so the move is part of their cost.
        received = [tensor.to(device) for tensor in way(tensors).values()]
        torch.get_device_module(device).synchronize()
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        times.append(seconds.item())
        assert received[0][0] == received[-1][-1] == step
    return statistics.median(times)


def compare(count, size, device, options):
    """Each way's first time, and its later ones."""
    make = functools.partial(torch.empty, dtype=torch.bfloat16, device=device)
    tensors = {f"layer{n}": make(size // 2) for n in range(count)}
    ways = {name: (way, tensors) for name, way in WAYS.items()}
    ways["raw"] = tensor_by_tensor, {"all": make(count * size // 2)}
    first = {name: measure(*given, device, 1) for name, given in ways.items()}
    repeats = 1 if count * size > 64 * MIB else options.repeats
    later = {name: functools.partial(measure, *way, device, repeats) for name, way in ways.items()}
    return first, in_turns(later, rounds=options.rounds)


def run(rank, options, store):
    torch.set_num_threads(1)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device, backend, where = torch.device("cpu"), "gloo", "the CPU"
    if options.device == "cuda":
        count = torch.cuda.device_count()
        if count < options.ranks:
            os.environ["NCCL_HOSTID"] = f"host{rank}"
        torch.cuda.set_device(device := torch.device("cuda", rank % count))
        backend = "cpu:gloo,cuda:nccl"
        where = f"{min(count, options.ranks)} x {torch.cuda.get_device_name()}"
    with gloo_at("127.0.0.1"):
        dist.init_process_group(backend, store, rank=rank, world_size=options.ranks)
    dist.broadcast(torch.zeros(1, device=device), 0)  # so that no way pays for the communicator
    rows = []
    for name, (count, size) in PAYLOADS.items():
        if count * size > options.max_mib * MIB:
            continue
        first, later = compare(count, size, device, options)
        cells = (f"{duration(later[way])} (first {duration(first[way])})" for way in later)
        share = later["raw"] / later["send_weights"]
        aim = f" (aim {AIM:.0%}{', MISSED' * (share < AIM)})" * ("weights" in name)
        rows.append([name, *cells, f"{share:.0%}{aim}"])
    if rank == 0:
        header = ["tensors", *WAYS, "one raw broadcast", "send_weights' share of its speed"]
        table(f"{options.ranks} ranks on {where}", header, rows)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--max-mib", type=int, default=1024, help="leave out larger payloads")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device; --device cpu checks the benchmark itself")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options, f"file://{folder}/store"), options.ranks)


if __name__ == "__main__":
    main()
