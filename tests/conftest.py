"""Every test fails if it leaves a process, a descriptor or a shared segment behind."""

import contextlib
import functools
import gc
import importlib.util
import os
import time
from multiprocessing import resource_tracker
from unittest import mock

import hypothesis
import psutil
import pytest
import torch

import safeproc
from safeproc.process import _template

from harness import script_env
from loopback_ray import local_ray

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


def pytest_collection_modifyitems(items):
    """Ray's threads never end, so its tests come after those that fork."""
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker("ray")
    items.sort(key=lambda item: bool(item.get_closest_marker("ray")))


@pytest.fixture(scope="session")
def ray_cluster():
    """One node with made-up CPUs and GPUs, and no setup hook."""
    if importlib.util.find_spec("ray").origin is None:  # only the folder of tests
        pytest.skip("needs the extra: ray")
    with mock.patch.dict(os.environ, script_env()), local_ray(num_cpus=8, num_gpus=2) as ray:
        yield ray


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def runtime(request):
    return request.param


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


def holdings_in(ray):
    """Ray starts and stops workers and sockets as it likes, so ask it what is in use."""
    held = {each for each in holdings() if "safeproc" in each}
    actors = ray._private.state.actors().items()
    held.update(f"actor {id}" for id, actor in actors if actor["State"] != "DEAD")
    groups = ray.util.placement_group_table().items()
    held.update(f"placement group {id}" for id, group in groups if group["state"] != "REMOVED")
    return held


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    look = holdings
    if request.node.get_closest_marker("ray"):
        look = functools.partial(holdings_in, request.getfixturevalue("ray_cluster"))
    else:
        warm_up()
    before = look()
    yield
    deadline = time.monotonic() + 10
    while (leaked := look() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not leaked
