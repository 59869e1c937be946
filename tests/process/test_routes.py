"""What a child sees and leaves behind is the same on every start route."""

import atexit
import logging
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import textwrap

import pytest
import torch

import safeproc
from safeproc import rng

from harness import run_command, run_ranks, run_script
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


def test_the_callers_settings(in_child):
    def settings():
        levels = multiprocessing.get_logger().level, logging.getLogger("of a test").level
        precision = torch.get_default_dtype(), torch.get_float32_matmul_precision()
        return levels, precision, sys.getrecursionlimit()

    def change(levels, precision, depth):
        multiprocessing.get_logger().setLevel(levels[0])
        logging.getLogger("of a test").setLevel(levels[1])
        torch.set_default_dtype(precision[0])
        torch.set_float32_matmul_precision(precision[1])
        sys.setrecursionlimit(depth)

    usual, changed = settings(), ((37, 3), (torch.float64, "medium"), 4321)
    change(*changed)
    try:
        assert in_child(settings) == changed
    finally:
        change(*usual)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no fp32_precision")
def test_the_callers_precision_by_torchs_newer_names(method):
    def settings():
        from torch.backends import cuda, cudnn

        return cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cuda.flash_sdp_enabled()

    def owner(rank, store):  # a process of its own, since the old names never work again
        from torch.backends import cuda, cudnn

        cuda.matmul.fp32_precision, cudnn.conv.fp32_precision = "tf32", "ieee"
        cuda.enable_flash_sdp(False)
        with safeproc.launch(Probe, start_method=method) as engines:
            return engines[0].call("run", settings)

    assert run_ranks(owner, 1, init=False) == [("tf32", "ieee", False)]


@pytest.mark.slow
def test_the_scripts_definitions_have_their_names_and_source(method, tmp_path):
    script = f"""
        import inspect, multiprocessing, pickle, safeproc, sys
        def square(n): return n * n
        class Engine:
            def work(self):
                with safeproc.get_context("fork").Pool(1) as pool:
                    nine = pool.apply(square, [3])
                is_same = type(pickle.loads(pickle.dumps(self))) is Engine
                return nine, is_same, inspect.getsource(Engine)[:12]
            def spawn(self):
                (child := multiprocessing.get_context("spawn").Process(target=int)).start()
                child.join()
                return child.exitcode
        print("ran")
        with safeproc.launch(Engine, start_method={method!r}) as engines:
            print(*engines[0].call("work"))
            assert {method!r} == "fork" or engines.call("spawn") == [0]
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert run_command([sys.executable, path]).stdout == "ran\n9 True class Engine\n"


def test_its_own_forks_are_guarded(in_child):
    def draws_of_two_forks():
        torch.set_num_threads(2)
        torch.ones(1 << 21).bfloat16()
        reader, writer = os.pipe()
        for _ in range(2):
            if not (pid := os.fork()):
                signal.alarm(20)
                torch.ones(1 << 21).bfloat16()
                kinds = {hazard.kind for hazard in safeproc.fork_hazards()}
                os.write(writer, b"%d " % torch.randint(1 << 40, ()) * ("threads" not in kinds))
                os._exit(0)
            os.waitpid(pid, 0)
        os.close(writer)
        return len(set(os.read(reader, 100).split()))

    assert in_child(draws_of_two_forks) == 2


@pytest.mark.parametrize("starter", ["launch", "restart", "get_context"])
def test_what_its_arguments_share_and_what_they_copy(starter, method):
    def use(slots, weight, private, generator, count, results):
        for slot in [*slots, weight.data, private]:
            slot += 1
        count.value += 1
        results.put((type(weight), torch.rand(2, generator=generator).tolist()))

    context = safeproc.get_context("template")
    slots = [torch.zeros(2).share_memory_()[1:] for _ in range(300)]
    weight, private = torch.nn.Parameter(torch.zeros(1)).share_memory_(), torch.zeros(1)
    count, results = context.Value("i"), context.SimpleQueue()
    arguments = slots, weight, private, rng.generator(5), count, results
    starts = 1 + (starter == "restart")
    if starter == "get_context":
        (child := safeproc.get_context(method).Process(target=use, args=arguments)).start()
        child.join()
        child.close()
    else:
        options = {"start_method": method, "max_restarts": starts - 1}
        with safeproc.launch(Probe, (use, *arguments), **options) as engines:
            if starter == "restart":
                engines.restart()
            engines.call("echo")
    assert {slot.item() for slot in [*slots, weight]} == {count.value} == {starts}
    assert private.item() == 0
    assert results.get() == (torch.nn.Parameter, torch.rand(2, generator=rng.generator(5)).tolist())


@pytest.mark.slow
def test_the_scripts_functions_bring_their_globals(method):
    script = f"""
        import safeproc, torch, probes
        LARGE, SMALL = torch.ones(1 << 17), torch.ones(2).to(torch.float8_e5m2)
        def large(): return LARGE.sum().item()
        def small(): return SMALL.float().sum().item()
        with safeproc.launch(probes.Probe, start_method={method!r}) as engines:
            print(*engines.call("run", large), *engines.call("run", small))
        with safeproc.get_context({method!r}).Pool(1) as pool:
            print(pool.apply(large), pool.apply(small))
    """
    assert run_script(script) == "131072.0 2.0\n" * 2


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
