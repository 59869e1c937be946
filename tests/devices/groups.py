"""Ranks on the toy device or on CUDA. The test's own process starts neither.

With too few GPUs, ranks share one, and NCCL is told that they are on different hosts.
"""

import importlib
import os

import torch
import torch.distributed as dist

from harness import run_ranks

GROUPS = ["device", "mixed", "gloo"]  # by their backends


def module_of(kind):
    if kind == "toy":
        importlib.import_module("toy_device")
    return getattr(torch, kind)


def apart(rank):
    return {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def on_devices(kind, group, work, size=2, *, share=False):
    """Run `work(rank, device)`. Rank 0 has the last device, since 0 is what a mistake gives."""

    def main(rank, store):
        count = (module := module_of(kind)).device_count()
        os.environ.update(NCCL_SOCKET_IFNAME="lo", TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
        if count < size and not share:
            os.environ.update(apart(rank))
        module.set_device(device := torch.device(kind, 0 if share else (-1 - rank) % count))
        backend = {"device": "nccl", "mixed": "cpu:gloo,cuda:nccl", "gloo": "gloo"}[group]
        if kind == "toy" and group != "gloo":
            os.environ.update({"TOY_WITHOUT_GLOO": "1"} if group == "device" else {})
            backend = "toy:toyccl"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        result = work(rank, device)
        return "done" if result is None else result

    return run_ranks(main, size, init=False)


def all_finish(kind, group, work, size=2):
    assert on_devices(kind, group, work, size) == ["done"] * size
