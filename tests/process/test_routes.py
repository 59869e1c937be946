"""What a child sees and leaves behind is the same on every start route."""

import atexit
import os
import resource
import tempfile

import pytest
import torch

import safeproc
from safeproc import rng

from probes import Probe


@pytest.fixture(params=["fork", "template", pytest.param("spawn", marks=pytest.mark.slow)])
def method(request):
    return request.param


@pytest.fixture(params=["launch", "get_context"])
def in_child(request, method):
    def in_rank(function):
        with safeproc.launch(Probe, start_method=method) as engines:
            return engines[0].call("run", function)

    def in_process(function):
        context = safeproc.get_context(method)
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            (child := context.Process(target=lambda: writer.send(function()))).start()
            child.join()
            child.close()
            return reader.poll() and reader.recv()

    return in_rank if request.param == "launch" else in_process


def test_the_callers_umask_and_limits(in_child):
    usual_mask, usual = os.umask(0o071), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, usual[1]))
    try:
        seen = in_child(lambda: (os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    finally:
        os.umask(usual_mask)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert seen == (0o071, 777)


def test_its_own_exit_hooks_run_and_not_the_callers(in_child, tmp_path):
    def work():
        atexit.register((tmp_path / "hook").touch)
        tempfile.kept = tempfile.TemporaryDirectory(dir=tmp_path)
        return tempfile.kept.name

    with tempfile.TemporaryDirectory(dir=tmp_path) as callers:
        assert in_child(work).startswith(str(tmp_path))
        assert {*os.listdir(tmp_path)} == {"hook", os.path.basename(callers)}


def test_a_restored_snapshot_gives_later_children_the_streams_that_they_had(in_child):
    def draw():
        return torch.rand(()).item()

    state, first, second = rng.snapshot(), in_child(draw), in_child(draw)
    rng.restore(state)
    assert in_child(draw) == first != second


def test_a_rank_does_not_take_over_its_owners_place_in_another_job(method, monkeypatch):
    names = ["GROUP_RANK", "MASTER_PORT", "PMI_RANK", "SLURM_PROCID", "SLURM_JOB_ID"]
    for name in names:
        monkeypatch.setenv(name, "1")

    def left():
        return [name for name in names if name in os.environ]

    with safeproc.launch(Probe, start_method=method) as engines:
        assert engines.call("run", left) == [["MASTER_PORT", "SLURM_JOB_ID"]]
