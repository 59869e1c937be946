"""Every test fails if it leaves a process, a descriptor or a shared segment behind."""

import contextlib
import gc
import os
import time
from multiprocessing import resource_tracker

import hypothesis
import psutil
import pytest
import torch

import safeproc
from safeproc.process import _template

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def warm_up():
    """The template and the resource tracker are meant to last as long as their owner."""
    if _template._template is None or not _template._template.is_usable():
        process = safeproc.get_context("template").Process(target=int)
        process.start()
        process.join()
        process.close()
    resource_tracker.ensure_running()


def holdings():
    held = set()
    for child in psutil.Process().children(recursive=True):
        held.add(f"process {child.pid}")
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if not target.startswith(("/dev/nvidia", "/dev/urandom")):
                held.add(f"descriptor {fd} -> {target}")
    with open("/proc/self/maps") as maps:
        held.update(line for line in maps if "memfd:safeproc" in line or "/dev/shm/" in line)
    return held


@pytest.fixture(autouse=True)
def nothing_left_behind():
    warm_up()
    before = holdings()
    yield
    deadline = time.monotonic() + 5
    while (leaked := holdings() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not leaked
