import shutil
import subprocess

import pytest


@pytest.fixture
def isolated(ray_installed):
    """A command prefix for a network namespace that has only loopback."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*prefix, "sh", "true"]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    return [*prefix, "sh"]


@pytest.fixture
def ray(ray_cluster):
    return ray_cluster


@pytest.fixture
def start_actor(ray):
    actors = []

    def start(kind, *args, **options):
        actors.append(ray.remote(kind).options(**options).remote(*args))
        return actors[-1]

    yield start
    for actor in actors:
        ray.kill(actor)
