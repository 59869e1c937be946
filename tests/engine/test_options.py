"""`launch`'s name, preload, initializer, env, process_group and cpus."""

import contextlib
import importlib
import logging
import os
import pathlib
import sys
import uuid
from multiprocessing import shared_memory

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import RemoteError, WorkerDiedError
from safeproc.process import cpu_share
from safeproc.process._proc import is_gvisor

from harness import LOOPBACK, run_script
from probes import Probe, raise_error, strike

WAYS = [
    {"start_method": "fork"},
    {"start_method": "template"},
    pytest.param({"start_method": "spawn"}, marks=pytest.mark.slow),
    pytest.param({"runtime": "ray"}, marks=pytest.mark.ray),
]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a module that notes each import, and reads a variable as it loads."""
    name = f"preloaded_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(
        "import os, torch\n"
        f"print('x', end='', file=open({str(tmp_path / 'imports')!r}, 'a'), flush=True)\n"
        "SEEN = os.environ.get('READ_AT_IMPORT')\n"
        "torch.ones(1 << 20).mul(2)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_the_name_is_in_titles_output_logs_and_errors(capsys, caplog):
    with safeproc.launch(Probe, name=" policy %s ", start_method="template") as engines:
        assert is_gvisor() or "policy %s" in " ".join(psutil.Process(engines.pids[0]).cmdline())
        engines.call("run", lambda: (print("hello"), logging.warning("careful")))
        with pytest.raises(RemoteError, match="In policy %s"):
            engines.call("run", raise_error)
        with pytest.raises(WorkerDiedError, match=r"of policy %s exited"):
            engines.call("run", strike, "os._exit")
    assert capsys.readouterr().out == "[policy %s rank 0] hello\n"
    assert "[policy %s rank 0] careful" in caplog.text


def test_a_module_is_preloaded_once_for_all_ranks_restarts_and_launches(module, tmp_path):
    def look():
        return module in sys.modules, os.environ["MINE"], torch.ones(1 << 20).mul(2)[-1].item()

    options = {"preload": module, "env": [{"MINE": 0}, {"MINE": 1}], "threads": 2}
    for _ in range(2):
        with safeproc.launch(Probe, world_size=2, max_restarts=1, **options) as engines:
            engines.restart()
            assert engines.call("run", look) == [(True, "0", 2), (True, "1", 2)]
    assert (tmp_path / "imports").read_text() == "x" and module not in sys.modules
    with safeproc.launch(Probe, start_method="template") as engines:
        assert engines.call("run", lambda: module in sys.modules) == [False]


@pytest.mark.slow
@pytest.mark.parametrize("values", [["same", "same"], ["first", None]])
def test_a_variable_that_is_read_at_import_takes_effect(module, values, monkeypatch, capfd):
    def look():
        return sys.modules[module].SEEN, torch.backends.cpu.get_cpu_capability()

    monkeypatch.setenv("READ_AT_IMPORT", "the owner's")
    env = [{"READ_AT_IMPORT": value, "ATEN_CPU_CAPABILITY": "default"} for value in values]
    with safeproc.launch(Probe, world_size=2, preload=[module], env=env) as engines:
        seen = engines.call("run", look)
    assert [each[0] for each in seen] == values
    assert {each[1] for each in seen} <= {"DEFAULT", "NO AVX"}
    assert ("since its READ_AT_IMPORT differs" in capfd.readouterr().err) == (None in values)


def test_a_fork_says_which_variables_come_too_late(caplog):
    with pytest.raises(ValueError, match="cannot take TORCH_LOGS"):
        safeproc.launch(Probe, env={"TORCH_LOGS": "dynamo"}, start_method="fork")
    with safeproc.launch(Probe, env={"MINE": "1"}, start_method="fork"):
        assert "MINE" in caplog.text


def test_a_module_that_cannot_be_preloaded_is_named():
    with pytest.raises(RemoteError, match="No module named 'no_such_module'"):
        safeproc.launch(Probe, preload=["no_such_module"], start_method="fork")


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_initializer_env_and_preload_on_every_route_and_after_a_restart(way):
    def initializer():
        os.environ["INITIALIZED"] = f"{safeproc.current_worker().rank} {'wave' in sys.modules}"

    class Engine(Probe):
        def __init__(self):
            self.log = [*map(os.getenv, ["INITIALIZED", "TEXT", "NUMBER", "HOME", "RANK"])]

    shared = {"TEXT": "é $HOME ${HOME}", "HOME": None}
    env = [{**shared, "NUMBER": np.int64(3)}, {**shared, "NUMBER": pathlib.Path("/4"), "RANK": 9}]
    options = {"initializer": initializer, "env": env, "preload": ["wave"], **way}
    before = dict(os.environ)
    with safeproc.launch(Engine, world_size=2, max_restarts=1, **options) as engines:
        for restart in (engines.restart, int):
            assert engines.call("take_log") == [
                ["0 True", shared["TEXT"], "3", None, "0"],
                ["1 True", shared["TEXT"], "/4", None, "9"],
            ]
            restart()
    assert dict(os.environ) == before


@pytest.mark.slow
def test_an_initializer_of_the_script_shares_its_globals_with_the_engine():
    script = """
        import safeproc
        SETTING = None
        def initializer():
            global SETTING
            SETTING = "set"
        class Engine:
            def get(self):
                return SETTING
        with safeproc.launch(Engine, initializer=initializer, start_method="template") as engines:
            print(engines.call("get"))
    """
    assert run_script(script) == "['set']\n"


def test_threads_follow_env():
    with safeproc.launch(Probe, env={"OMP_NUM_THREADS": " 3 "}) as engines:
        assert engines.call("run", torch.get_num_threads) == [3]


def test_a_process_group_for_one_rank_or_for_none(runtime, tmp_path):
    def own_group():
        assert not dist.is_initialized()
        os.environ.update(LOOPBACK)
        me = safeproc.current_worker()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=me.rank, world_size=2)

    with safeproc.launch(Probe, process_group=True, runtime=runtime) as engines:
        assert engines.call("run", dist.get_world_size) == [1]
    options = {"process_group": False, "runtime": runtime}
    with safeproc.launch(Probe, (own_group,), world_size=2, **options) as engines:
        assert engines.call("run", safeproc.broadcast.all_gather_object, 1) == [[1, 1]] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("given", [False, True])
def test_each_rank_and_all_its_threads_are_pinned(runtime, given):
    def look():
        sets = {frozenset(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}
        return [sorted(each) for each in sets], torch.get_num_threads()

    allowed = sorted(os.sched_getaffinity(0))
    cpus = [f" {allowed[1]}-{allowed[1]}", {np.int64(allowed[0])}] if given else "Auto"
    with safeproc.launch(Probe, world_size=2, cpus=cpus, runtime=runtime) as engines:
        ((first,), threads), ((second,), _) = engines.call("run", look)
    assert not set(first) & set(second) and threads <= len(first) <= len(allowed) // 2
    assert not given or (first, second) == ([allowed[1]], [allowed[0]])
    assert sorted(os.sched_getaffinity(0)) == allowed


def test_more_ranks_than_cpus_share_them():
    allowed = os.sched_getaffinity(0)
    shares = [cpu_share(rank, 2 * len(allowed)) for rank in range(2 * len(allowed))]
    assert sorted(cpu for (cpu,) in shares) == sorted([*allowed] * 2)


def test_a_cpu_that_is_not_there_is_named():
    with pytest.raises(RemoteError, match=r"cannot run on CPUs \[9999\]"):
        safeproc.launch(Probe, cpus=[min(os.sched_getaffinity(0)), 9999])


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"name": 3}, TypeError, "name must be a string"),
        ({"name": "two\nlines"}, ValueError, "one line"),
        ({"preload": ["a b"]}, ValueError, "not the name of a module"),
        ({"preload": [importlib.import_module]}, TypeError, "names of modules"),
        ({"initializer": "setup"}, TypeError, "initializer must be"),
        ({"on_restart": Probe.later}, TypeError, "plain function"),
        ({"env": "A=1"}, TypeError, "dict"),
        ({"env": [{}, {}]}, ValueError, "2 dicts"),
        ({"env": {"A=": "1"}}, ValueError, "name of a variable"),
        ({"env": {"A": [1]}}, TypeError, "text, a number or None"),
        ({"process_group": "False"}, ValueError, "True or False"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency"),
        ({"max_queued_bytes": "1G"}, TypeError, "max_queued_bytes"),
        ({"cpus": "0-"}, ValueError, "0-3,8"),
        ({"cpus": [[]]}, ValueError, "at least one CPU"),
        ({"cpus": [range(10**9)]}, ValueError, "at most"),
        ({"cpus": ["0", "1"]}, ValueError, "each of the 1 ranks"),
    ],
)
def test_wrong_arguments(options, kind, text):
    with pytest.raises(kind, match=text):
        safeproc.launch(Probe, **options)


@pytest.mark.slow
def test_a_preloaded_module_sees_what_it_would_in_a_fresh_process(tmp_path, monkeypatch):
    source = "import os, subprocess\nos.environ['SET'] = 'yes'\n"
    source += "SEEN = os.environ['READ'], subprocess.call('false')"
    (tmp_path / "probing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        return *sys.modules["probing"].SEEN, os.environ["SET"]

    for value in "ab":
        monkeypatch.setenv("READ", value)
        with safeproc.launch(Probe, preload="probing") as engines:
            assert engines.call("run", look) == [(value, 1, "yes")]


@pytest.mark.parametrize("method", ["fork", "template"])
def test_shared_memory_that_a_rank_attaches_to_outlives_it(method):
    with contextlib.closing(shared_memory.SharedMemory(create=True, size=8)) as memory:
        with safeproc.launch(Probe, start_method=method) as engines:
            engines.call("run", lambda name: shared_memory.SharedMemory(name).size, memory.name)
        assert os.path.exists(f"/dev/shm/{memory.name}")
        memory.unlink()
