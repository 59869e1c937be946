import pytest

import safeproc

from probes import Probe


def launch_pair(request, runtime):
    """A module's `LAUNCH` has its other arguments."""
    options = {"engine": Probe, "world_size": 2, **getattr(request.module, "LAUNCH", {})}
    return safeproc.launch(runtime=runtime, **options)


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def lasting_engines(request):
    """Actors take seconds to start, so a module's tests share one pair."""
    if request.param == "local":
        yield None
        return
    request.getfixturevalue("ray_cluster")
    with launch_pair(request, "ray") as engines:
        yield engines


@pytest.fixture
def engines(lasting_engines, request):
    if lasting_engines:
        lasting_engines.call("take_log")
        yield lasting_engines
    else:
        with launch_pair(request, "local") as engines:
            yield engines


@pytest.fixture
def gate(tmp_path):
    """Ranks wait for this file."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()
