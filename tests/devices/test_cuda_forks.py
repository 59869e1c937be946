"""Each fork hazard of a real driver is seen, and a plain fork really fails after it."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import safeproc

from harness import run_ranks

pytestmark = pytest.mark.gpu


def use_cuda():
    torch.ones(1, device="cuda").item()


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def nccl():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device="cuda"))


def works_in_a_fork(action):
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("before", "in_child", "kind"),
    [
        (torch.cuda.device_count, use_cuda, None),
        (torch.cuda.is_available, use_cuda, "cuda"),
        (use_cuda, use_cuda, "cuda"),
        (backward, backward, "autograd"),
        (nccl, use_cuda, "process-group"),
    ],
    ids=["device_count", "is_available", "a tensor", "backward", "nccl"],
)
def test_a_hazard(before, in_child, kind):
    def work(*_):
        before()
        fatal = {each.kind for each in safeproc.fork_hazards() if each.severity == "fatal"}
        return fatal, works_in_a_fork(in_child)

    [(fatal, works)] = run_ranks(work, 1, init=False)
    assert (kind in fatal and not works) if kind else (works and not fatal)
