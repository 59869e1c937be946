"""The payloads of the broadcast benchmarks, and the ping-pong that times them."""

import mmap
import statistics
import time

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
