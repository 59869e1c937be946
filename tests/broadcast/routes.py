"""Every way that a collective can travel, set up in real ranks over real gloo."""

import contextlib
import functools
import os
import types
from pathlib import Path

import cloudpickle
import torch

from safeproc import broadcast
from safeproc.broadcast import _channel

from harness import by_value, run_ranks

# name: the transport argument, what auto_transport says, and (has_gloo, device_type) if forced.
# The last two run the code for NCCL-only and mixed groups, with the CPU as their device.
ROUTES = {
    "shm": ("auto", "shm", None),
    "gloo": ("group", "shm", None),
    "hosts": ("auto", "shm+group", None),
    "device": ("group", "shm", (False, "cpu")),
    "mixed": ("auto", "shm", (True, "cpu")),
}
# Sizes in bytes that fit a header, need a few chunks of a ring, and need many.
SIZES = (8, 300_000, 3_000_000)


def take(route, rank):
    """The collectives, bound to `route`. On "hosts", ranks 0 and 1 share one, and so on."""
    transport, _, backends = ROUTES[route]
    if backends:
        _channel._backends = lambda group: backends
    if route == "hosts":
        _channel.host_key = lambda: rank // 2
    names = ["broadcast_object", "broadcast_into", "all_gather_object"]
    calls = {
        name.removesuffix("_object").removeprefix("broadcast_"): functools.partial(
            getattr(broadcast, name), transport=transport
        )
        for name in [*names, "gather_object", "scatter_object"]
    }
    for name in ("send", "receive"):
        calls[name] = functools.partial(getattr(broadcast, f"{name}_weights"), transport=transport)
    return types.SimpleNamespace(route=route, rank=rank, **calls)


def run_cases(route, cases, world_size=4):
    """Call each `case(on)` on all ranks of one group, in turn. Returns the last one's values."""
    pickled = [by_value(case) for case in cases]

    def work(rank):
        on = take(route, rank)
        assert broadcast.auto_transport() == ROUTES[route][1]
        return [cloudpickle.loads(case)(on) for case in pickled][-1]

    return run_ranks(work, world_size)


def filled(value, size):
    return torch.full((size,), value, dtype=torch.uint8)


def is_filled(tensor, value, size):
    return tensor.shape == (size,) and tensor.min().item() == tensor.max().item() == value


def memory_files():
    """Paths of this process's descriptors of safeproc's shared memory."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "safeproc-broadcast" in os.readlink(path):
                found.append(path)
    return found


def shared_bytes():
    return sum(path.stat().st_blocks * 512 for path in memory_files())
