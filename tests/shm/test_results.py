"""A result changes only when its holder writes to it."""

import ctypes
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from memory_model import Program, check_any_sequence, run_mix

from safeproc.broadcast import broadcast_object
from safeproc.shm import _pool, _retention

from harness import run_command, run_ranks, run_script


def test_any_sequence_of_uses():
    assert run_ranks(lambda *_: check_any_sequence() or "passed", 1, init=False) == ["passed"]


def test_control_the_model_catches_a_block_that_is_used_again_too_early():
    def work(rank, store):
        _pool._Block.take = lambda block: memoryview(block._memory)
        with pytest.raises(AssertionError, match="changed"):
            check_any_sequence()
        return "caught"

    assert run_ranks(work, 1, init=False) == ["caught"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_the_same_mix_from_several_threads_of_several_ranks(seed):
    def work(rank):
        _retention.MIN_KEEP_SECONDS, _retention.TRIM_SECONDS = 0.001, 0.002
        run_mix(seed, 150, [dist.new_group(), dist.new_group()])
        return "passed"

    assert run_ranks(work, 3) == ["passed"] * 3


def filled(value):
    return broadcast_object(torch.full((1 << 18,), float(value)))


def test_a_fork_that_runs_no_hooks_keeps_its_results():
    def work(rank):
        _retention.TRIM_SECONDS = 1000  # a thread that wanted the GIL would hang such a child
        program = Program(
            0, lambda _: (filled(len(program.log)), np.full(1 << 18, len(program.log)))
        )
        program.receive()
        program.fork(ctypes.PyDLL(None).fork)  # which keeps the GIL
        for program.log in ["a", "ab", "abc"]:
            program.drop()
            program.receive()
        program.let_a_fork_exit()
        return program.is_intact()

    assert run_ranks(work) == [True] * 2


def test_locked_memory_shows_each_new_message():
    def work(rank):
        addresses, system = {filled(1).data_ptr() for _ in range(3)}, ctypes.CDLL(None)
        if rank == 1 and system.mlockall(1):  # without the right to, lock the part that matters
            assert not any(system.mlock(ctypes.c_void_p(at), 1 << 20) for at in addresses)
        return [filled(n).mean().item() for n in range(2, 6)]

    assert run_ranks(work)[1] == [2, 3, 4, 5]


def test_a_print_to_a_closed_stream_lands_in_no_memory_of_ours():
    def work(rank):
        os.closerange(0, 3)
        held = filled(1)
        for fd in (1, 2):
            os.write(fd, b"a line of the log\n" * 50_000)
        return held.eq(1).all().item(), filled(2).eq(2).all().item(), os.readlink("/proc/self/fd/1")

    assert run_ranks(work) == [(True, True, os.devnull)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "template", "spawn"])
def test_engines_work_with_the_standard_streams_closed(method):
    script = f"""
        import os, torch, safeproc
        from probes import Probe
        out = os.dup(1)
        os.closerange(0, 3)
        with safeproc.launch(Probe, start_method={method!r}) as engines:
            held = engines.call("echo", torch.ones(1 << 18))[0]
            os.write(1, b"a line of the log" * 50_000)
            os.write(out, b"%d" % (held + engines.call("echo", held)[0]).sum())
    """
    assert run_script(script) == str(2 << 18)


GVISOR = """
import os, sys, time, psutil, torch, torch.distributed as dist, safeproc
from probes import Probe

torch.set_num_threads(1)
rank = 0 if (child := os.fork()) else 1
options = dist.ProcessGroupGloo._Options()
options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
group = dist.ProcessGroupGloo(dist.FileStore(sys.argv[1], 2), rank, 2, options)
for value in (1.0, 2.0):
    sent = None if rank else torch.full((8 << 20,), value)
    assert safeproc.broadcast.broadcast_object(sent, 0, group, transport="shm").eq(value).all()
del group
if rank:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0

with safeproc.launch(Probe, start_method="fork") as engines:
    sent = torch.ones(16 << 20)
    before = psutil.virtual_memory().used
    for _ in range(4):
        assert engines.call("run", len, sent) == [len(sent)]
    until = time.monotonic() + 40
    while psutil.virtual_memory().used - before > 32 << 20:
        assert time.monotonic() < until, "the memory was not given back"
        time.sleep(0.2)
print("passed")
"""


@pytest.mark.slow
def test_results_are_right_and_memory_goes_back_under_gvisor(tmp_path):
    sandbox = ["runsc", f"--root={tmp_path}/state", "--network=none", "--ignore-cgroups", "do"]
    if (
        not shutil.which("runsc")
        or subprocess.run([*sandbox, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs gVisor's runsc")
    assert (
        run_command([*sandbox, sys.executable, "-c", GVISOR, tmp_path / "store"]).stdout.split()[-1]
        == "passed"
    )
