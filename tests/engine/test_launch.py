"""Launching: from anywhere, with any start method, and with wrong arguments."""

import asyncio
import json
import os
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zmq

import safeproc

from harness import python, run_command, run_ranks, run_script
from probes import Probe

METHODS = ["fork", "template", "spawn"]
UNGUARDED = textwrap.dedent("""
    import dataclasses, sys, safeproc
    with open(sys.argv[1], "a") as file:
        file.write("ran\\n")

    @dataclasses.dataclass
    class Batch:
        size: int

    class Engine:
        def double(self, batch):
            assert isinstance(batch, Batch)
            return Batch(batch.size * 2)

    for method in sys.argv[2:]:
        with safeproc.launch(Engine, start_method=method) as engines:
            print(engines[0].call("double", Batch(2)) == Batch(4))
""")


@pytest.mark.slow
def test_an_unguarded_script_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "runs", *METHODS]
    assert run_command(command).stdout.split() == ["True"] * 3
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.slow
def test_a_script_on_stdin(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with open(tmp_path / "script.py") as script:
        command = [sys.executable, "-", tmp_path / "runs", "auto", "template"]
        assert run_command(command, stdin=script).stdout.split() == ["True"] * 2
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.slow
def test_cached_and_redefined_functions_of_the_script():
    script = """
        import functools, safeproc, probes
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        def version():
            return "old"
        with safeproc.launch(probes.Probe, start_method="fork") as forked:
            def version():
                return "new"
            with safeproc.launch(probes.Probe, start_method="template") as clean:
                print(forked.call("run", version), clean.call("run", lambda: fib(80) % 100))
            with safeproc.get_context("template").Pool(1) as pool:
                print(pool.map(fib, [10]), pool.apply(version))
    """
    assert run_script(script) == "['new'] [85]\n[55] new\n"


def test_a_fork_starts_with_torchs_usual_modes():
    with torch.inference_mode(), torch.autocast("cpu"):
        engines = safeproc.launch(Probe, start_method="fork")
    with engines:
        result = engines[0].call("run", lambda: torch.nn.Linear(1, 1)(torch.ones(1)))
    assert result.requires_grad and result.dtype == torch.float32


@pytest.mark.slow
def test_a_notebook(tmp_path):
    cells = [
        "import safeproc\nclass Engine:\n def speak(self):\n  print('hello')\n  return 1",
        "engines = safeproc.launch(Engine)\nprint(await engines.acall('speak'))\nengines.close()",
        "class Engine:\n    def speak(self):\n        return 2",
        "with safeproc.launch(Engine) as engines:\n    print(engines.call('speak'))",
    ]
    script = f"""
        import nbclient, nbformat.v4 as v4
        notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, {cells!r})))
        nbclient.execute(notebook)
        print("".join(output.text for cell in notebook.cells for output in cell.outputs))
    """
    homes = dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR"], str(tmp_path))
    assert sorted(run_script(script, env=homes).split("\n")) == [
        "",
        "",
        "[1]",
        "[2]",
        "[rank 0] hello",
    ]


def two_ranks(**options):
    with safeproc.launch(Probe, world_size=2, **options) as engines:
        return engines.call("run", lambda: (dist.get_rank(), os.environ["WORLD_SIZE"]))


TWO_RANKS = [(0, "2"), (1, "2")]


def test_a_running_event_loop():
    async def main():
        with safeproc.launch(Probe, start_method="fork") as engines:
            return await engines.acall("later", 1)

    assert asyncio.run(main()) == [1]


@pytest.mark.slow
def test_a_daemon_pool_worker():
    script = """
        import multiprocessing, safeproc, probes
        def start_a_process():
            process = multiprocessing.Process(target=int)
            process.start()
            process.join()
            return process.exitcode

        def task(method):
            with safeproc.launch(probes.Probe, start_method=method) as engines:
                return engines[0].call("run", start_a_process)

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(task, ["auto", "template"]))
            try:
                pool.apply(start_a_process)
            except AssertionError as error:
                print(error)
    """
    assert run_script(script) == "[0, 0]\ndaemonic processes are not allowed to have children\n"


def test_another_engine():
    def inner():
        with safeproc.launch(Probe, world_size=2) as engines:
            return engines.call("run", dist.get_rank)

    with safeproc.launch(Probe) as outer:
        assert outer[0].call("run", inner) == [0, 1]


def test_a_rank_of_another_launcher_with_a_live_group():
    def work(rank):
        os.environ.update(RANK="7", WORLD_SIZE="8", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        with pytest.raises(safeproc.UnsafeForkError, match="process-group") as caught:
            safeproc.launch(Probe, start_method="fork")
        assert caught.value.hazards[0].kind == "process-group"
        result = two_ranks()
        dist.barrier()
        return result, os.environ["RANK"]

    assert run_ranks(work, 1) == [(TWO_RANKS, "7")]


def test_a_live_zmq_context_keeps_its_port():
    with zmq.Context() as context:
        with context.socket(zmq.PULL) as socket:
            port = socket.bind_to_random_port("tcp://127.0.0.1")
            engines = safeproc.launch(Probe)
        with engines:
            links = engines[0].call("run", lambda: __import__("psutil").Process().net_connections())
            assert port not in [link.laddr.port for link in links]


@pytest.mark.slow
def test_the_host_stays_as_it_was():
    script = """
        import multiprocessing, os, signal, safeproc, probes, torch
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            method = multiprocessing.get_start_method(allow_none=True)
            return handlers, mask, dict(os.environ), method, torch.get_rng_state().tolist(), (
                torch.get_num_threads())
        signal.signal(signal.SIGTERM, print)
        signal.signal(signal.SIGUSR1, print)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)  # threadpoolctl sets it
        before = state()
        for method in ("fork", "template"):
            options = {"world_size": 2, "seed": 1, "start_method": method}
            with safeproc.launch(probes.Probe, **options) as engines:
                assert state() == before
                assert engines[0].call("run", signal.getsignal, signal.SIGUSR1) == signal.SIG_DFL
                assert engines[0].call("run", lambda: signal.getsignal(signal.SIGTERM) is not print)
                assert engines[0].call("run", os.system, "exit 3") == 3 << 8
        print(state() == before)
    """
    assert run_script(script) == "True\n"


@pytest.mark.parametrize("method", METHODS)
def test_the_rank_gets_the_callers_surroundings(method, tmp_path, monkeypatch):
    monkeypatch.setenv("SET_JUST_NOW", "é $x")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with safeproc.launch(Probe, start_method=method) as engines:
        seen = engines[0].call("run", lambda: (os.environ["SET_JUST_NOW"], os.getcwd(), sys.path))
    assert seen == ("é $x", str(tmp_path), sys.path)


def test_parallel_work_in_the_parent_does_not_freeze_the_rank():
    script = """
        import json, threading, torch, safeproc
        torch.set_num_threads(2)
        weights = torch.ones(1 << 20).mul(2)
        class Engine:
            def __init__(self, unpicklable):
                pass
            def cast(self):
                return weights.to(torch.bfloat16)[-1].item(), torch.get_num_threads()
        with safeproc.launch(Engine, (threading.Lock(),), threads=2) as engines:
            print(json.dumps([engines[0].call("cast"), torch.get_num_threads()]))
    """
    assert json.loads(run_script(script)) == [[2, 2], 2]


def test_seeds_are_each_ranks_own_and_repeat(runtime):
    def draw():
        import random

        return torch.rand(()).item(), np.random.rand(), random.random()

    def draws(**options):
        with safeproc.launch(Probe, world_size=2, **options) as engines:
            return engines.call("run", draw)

    first = draws(seed=2**64 - 1, runtime=runtime)
    assert first == draws(seed=np.uint64(2**64 - 1), start_method=" Template ")
    assert len({n for run in (first, draws(seed=0), draws()) for rank in run for n in rank}) == 18


def test_what_a_rank_is_given():
    with safeproc.launch(Probe, world_size=2, seed=5, threads=3, device=["cpu", " META"]) as group:
        assert group.call("run", safeproc.current_worker) == [
            safeproc.Worker(0, 2, 0, torch.device("cpu"), 5, 3),
            safeproc.Worker(1, 2, 1, torch.device("meta"), 5, 3),
        ]
        assert group.call("run", torch.get_num_threads) == [3, 3]


def test_groups_side_by_side_do_not_meet():
    results = []
    threads = [threading.Thread(target=lambda: results.append(two_ranks())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [TWO_RANKS] * 3


def test_a_lone_engine_may_call_collectives():
    with safeproc.launch(Probe) as engines:
        assert engines.call("run", safeproc.broadcast.broadcast_object, "own") == ["own"]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"world_size": 0}, ValueError, "at least 1"),
        ({"world_size": "2"}, TypeError, "world_size must be an integer"),
        ({"world_size": 10**9}, ValueError, "at most"),
        ({"args": "text"}, TypeError, "tuple"),
        ({"seed": -1}, ValueError, "range"),
        ({"seed": 2**64}, ValueError, "range"),
        ({"threads": 0}, ValueError, "threads"),
        ({"device": "cuda:99"}, ValueError, "Devices here"),
        ({"device": ["cpu"] * 2}, ValueError, "2 devices"),
        ({"start_method": "forkserver"}, ValueError, "template"),
        ({"start_timeout": "soon"}, TypeError, "seconds"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"runtime": "slurm"}, ValueError, "runtime"),
        ({"num_gpus": 1}, ValueError, 'runtime="ray"'),
        ({"args": (threading.Lock(),), "start_method": "template"}, TypeError, "picklable"),
    ],
)
def test_wrong_arguments(options, kind, text):
    with pytest.raises(kind, match=text):
        safeproc.launch(Probe, **options)


@pytest.mark.gpu
def test_a_started_driver_is_never_forked():
    script = """
        import torch, safeproc, probes
        torch.cuda.is_available()
        with safeproc.launch(probes.Probe, device="cuda") as engines:
            result = engines[0].options(device="cpu").call("run", torch.ones, 2, device="cuda")
        print(result.tolist())
    """
    assert run_command(python(script)).stdout == "[1.0, 1.0]\n"


@pytest.mark.parametrize(("size", "shared"), [(16, False), (1 << 20, True)])
def test_large_arguments_and_results_pass_through_shared_memory(size, shared):
    def spans():
        with open("/proc/self/maps") as maps:
            found = [line.split()[0].split("-") for line in maps if "memfd:safeproc-re" in line]
        return [range(int(low, 16), int(high, 16)) for low, high in found]

    def came_through(tensor):
        assert not any(tensor.data_ptr() in span for span in spans())
        return any(len(span) >= tensor.nbytes for span in spans())

    with safeproc.launch(Probe) as engines:
        assert engines[0].call("run", came_through, torch.ones(size)) is shared
        assert came_through(engines[0].call("run", torch.ones, 2 * size)) is shared
