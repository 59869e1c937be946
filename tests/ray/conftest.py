import pytest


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
