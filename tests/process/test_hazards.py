import pickle
import shutil
import subprocess
import textwrap

import pytest
import torch

import safeproc
from safeproc.process._proc import is_gvisor
from safeproc.process._start import choose_method
from safeproc.process._system import usable_cpus

from harness import run_script

REPORT = """
from safeproc.process._start import choose_method
import safeproc
try:
    explicit = choose_method("fork")
except safeproc.UnsafeForkError:
    explicit = "refused"
print(choose_method("auto"), explicit, *sorted({h.kind for h in safeproc.fork_hazards()}))
"""
INTER_OP = '''
import torch
unit = torch.jit.CompilationUnit("""
def double(x): return x * 2
def forks(x): return torch.jit.wait(torch.jit.fork(double, x))
""")
unit.forks(torch.ones(1))
'''
GROUP = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
THREAD = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""
NAMELESS = """
import ctypes
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.pause, None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch", "fork fork"),
        ("import torch; torch.set_num_threads(2); torch.ones(1 << 22).half()", "fork fork openmp"),
        (THREAD, "template fork threads"),
        ("import zmq; socket = zmq.Context().socket(zmq.PULL)", "template fork zmq"),
        (NAMELESS, "template fork threads"),
        (INTER_OP, "template refused inter-op"),
        (GROUP, "template refused gloo process-group"),
    ],
    ids=["clean", "openmp", "thread", "zmq", "native thread", "inter-op", "group"],
)
def test_auto_avoids_and_fork_refuses(source, expected):
    said = run_script(textwrap.dedent(source) + REPORT).strip()
    if source == GROUP and torch.__version__ < (2, 13):  # gloo's threads may have no names there
        assert said.startswith("template refused") and "process-group" in said
    else:
        assert said == expected


@pytest.mark.skipif(is_gvisor(), reason="it has one scheduling policy")
def test_a_thread_that_has_not_run_yet_is_still_named():
    script = """
        import os, safeproc, zmq
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # new threads do not cut in
        safeproc.fork_hazards()
        seen = set()
        for _ in range(20):
            with zmq.Context() as context, context.socket(zmq.PULL):
                seen.add("zmq" in [hazard.kind for hazard in safeproc.fork_hazards()])
        print(seen)
    """
    assert run_script(script) == "{True}\n"


def test_the_check_starts_nothing():
    source = """
        import os, sys, safeproc
        print(safeproc.fork_hazards(), "torch" in sys.modules, len(os.listdir("/proc/self/task")))
    """
    assert run_script(source) == "[] False 1\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_started_driver_is_seen_while_torchs_flag_is_off(tmp_path):
    """A stand-in driver, so this checks the decision only. The `gpu` test is its twin."""
    source = "int up; int cuInit() {up = 1; return 0;} int cuDeviceGetCount() {return up ? 0 : 3;}"
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    load = f"import ctypes; driver = ctypes.CDLL({str(library)!r})"
    output = run_script(load + REPORT + REPORT + "driver.cuInit()" + REPORT)
    assert output.splitlines() == ["fork fork", "fork fork", "template refused cuda"]


def test_a_poisoned_child_does_not_fork_if_it_has_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "cuda" not in [hazard.kind for hazard in safeproc.fork_hazards()]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_method("auto") == "template"
    with pytest.raises(safeproc.UnsafeForkError, match="forked after cuda had started") as raised:
        safeproc.get_context("fork").Process(target=int).start()
    assert [h.kind for h in pickle.loads(pickle.dumps(raised.value)).hazards] == ["cuda"]


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("2:cpu,cpuacct:/host", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cpu_quota(groups, files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == cpus
