"""The payloads of the broadcast benchmarks, and the two ways to time them."""

import mmap
import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

MIB = 1 << 20


def bf16(size):
    return torch.ones(size // 2, dtype=torch.bfloat16)


PAYLOADS = {
    "control": lambda: {"step": 7, "op": "decode", "scale": 0.7, "ids": list(range(1000, 1032))},
    "batch": lambda: {f"input{i}": torch.arange(256) for i in range(8)},
    "1 MiB": lambda: {"tensor": bf16(MIB)},
    "16 MiB": lambda: {"tensor": bf16(16 * MIB)},
    "weights": lambda: {f"layer{i}": bf16(4 * MIB) for i in range(64)},
}


def is_large(payload):
    return getattr(next(iter(payload.values())), "nbytes", 0) >= MIB


def read_every_page(payload):
    for tensor in payload.values():
        tensor.view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()


def with_torch(obj, src):
    box = [obj]
    dist.broadcast_object_list(box, src)
    return box[0]


def ping_pong(broadcast, payload, use=None, seconds=0.25):
    """Half a round trip between ranks 0 and 1, as a median. The receiver calls `use`."""
    rank = dist.get_rank()
    use = use or (read_every_page if is_large(payload) else None)

    def round_trips(count):
        times = []
        for _ in range(count):
            start = time.perf_counter()
            for src in (0, 1):
                received = broadcast(payload if rank == src else None, src)
                if use and rank != src:
                    use(received)
                del received
            times.append(time.perf_counter() - start)
        return with_torch(statistics.median(times), 0)  # rank 0's, so that all count alike

    dist.barrier()
    warm_up = round_trips(1)
    warm_up = round_trips(3) if warm_up < seconds else warm_up
    return round_trips(min(max(int(seconds / warm_up), 1), 5000)) / 2


class Paced(NamedTuple):
    seconds: float  # from the start of the send until the receiver has read the object
    source_cpu: float  # seconds for one message
    receiver_cpu: float  # a share of a core


def compute(seconds):
    """A step's work, which keeps the core busy and fills its caches."""
    weights, until = torch.ones(192, 192), time.perf_counter() + seconds
    while time.perf_counter() < until:
        weights @ weights


def paced(ways, payload, pause, count, skip):
    """Rank 0 calls `pause` before each message, and the ways take turns. `skip` warm up first."""
    use, records = is_large(payload) and read_every_page, {name: [] for name in ways}
    dist.barrier()
    for _ in range(skip + count):
        for name, broadcast in ways.items():
            if dist.get_rank() == 0:
                pause()
            cpu, start = time.process_time(), time.perf_counter()  # one clock for the whole host
            received = broadcast(None if dist.get_rank() else payload, 0)
            if use and dist.get_rank():
                use(received)
            records[name].append((start, time.perf_counter(), time.process_time() - cpu))
            del received
    dist.all_gather_object(both := [None, None], records)
    return {name: _summary(both[0][name][skip:], both[1][name][skip:]) for name in ways}


def _summary(source, receiver):
    return Paced(
        statistics.median(
            theirs[1] - ours[0] for ours, theirs in zip(source, receiver, strict=True)
        ),
        statistics.median(cpu for _, _, cpu in source),
        sum(cpu for _, _, cpu in receiver) / sum(end - start for start, end, _ in receiver),
    )
