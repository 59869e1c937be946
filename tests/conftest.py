"""Every test fails if it leaves a process, a descriptor or a shared segment behind."""

import functools
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
from unittest import mock

import hypothesis
import pytest
import torch

from safeproc.process import _template

from harness import become_another_user, run_ranks, run_script, script_env
from leaks import holdings, leaked_since, warm_up
from loopback_ray import local_ray

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it


@functools.cache
def count_gpus():
    """Another process asks, since that may start the driver, and this one has to fork."""
    has_cuda = torch.backends.cuda.is_built()
    return int(run_script("import torch; print(torch.cuda.device_count())")) if has_cuda else 0


@pytest.fixture
def gpu_count():
    return count_gpus()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not count_gpus():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("plain_cpu"):
        pytest.skip("needs the environment of make test-vllm")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Ray's threads never end, so its tests come after those that fork."""
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker("ray")
        if any(map(item.get_closest_marker, ("ray", "model", "vllm"))):
            item.add_marker("slow")
    items.sort(key=lambda item: bool(item.get_closest_marker("ray")))


@pytest.fixture(scope="session")
def ray_installed():
    try:
        importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the extra: ray")


@pytest.fixture(scope="session")
def ray_cluster(ray_installed):
    """One node with made-up CPUs and GPUs, and no setup hook."""
    with (
        mock.patch.dict(os.environ, script_env()),
        mock.patch("safeproc.ray._placement.accelerator_type", str),  # so none is taken unasked
        local_ray(num_cpus=8, num_gpus=2) as ray,
    ):
        yield ray


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def runtime(request):
    return request.param


@pytest.fixture
def isolated(ray_installed):
    """A command prefix for a network namespace that has only loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*prefix, "sh", "true"]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    return [*prefix, "sh"]


@pytest.fixture
def two_users():
    if os.geteuid() or run_ranks(lambda *_: become_another_user(), 1, init=False) != [True]:
        pytest.skip("needs to be root, to become a second user")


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
    _template._latest = _template.plain_template  # or a template of the test's own stays warm
    assert not leaked_since(before, look)
