"""Engines on Ray beside plain actors: small calls, weights, and what the setup hook costs."""

import statistics
import time

from payloads import PAYLOADS, read_every_page
from report import duration, faster, in_turns, median_seconds, table, within

import safeproc
from safeproc import broadcast

from loopback_ray import local_ray


class Member(safeproc.ray.SafeActorMixin):
    def __init__(self, is_trainer=False):
        self.weights = PAYLOADS["weights"]() if is_trainer else None

    def put(self):
        import ray

        return [ray.put(self.weights)]

    def get(self, boxed):
        import ray

        read_every_page(ray.get(boxed[0]))

    def share(self):
        received = broadcast.broadcast_object(self.weights)
        if self.weights is None:
            read_every_page(received)


class Engine:
    def echo(self, value):
        return value

    def read(self, weights):
        read_every_page(weights)


def small_calls(ray):
    actor = ray.remote(Engine).remote()
    with safeproc.launch(Engine, runtime="ray") as engines:
        engine = engines[0]
        ways = {
            "ours": lambda: median_seconds(lambda: engine.call("echo", 1), seconds=0.3),
            "peer": lambda: median_seconds(lambda: ray.get(actor.echo.remote(1)), seconds=0.3),
        }
        in_turns(ways, rounds=3)
        return in_turns(ways, rounds=15)


def weights(ray):
    """From a trainer actor to two others, and from the driver to two ranks."""
    actors = [ray.remote(Member).remote(rank == 0) for rank in range(3)]
    safeproc.ray.connect(actors)

    def put_and_get():
        boxed = actors[0].put.remote()
        ray.get([actor.get.remote(boxed) for actor in actors[1:]])

    tensors = PAYLOADS["weights"]()
    with safeproc.launch(Engine, world_size=2, runtime="ray") as engines:
        actions = {
            "broadcast": lambda: ray.get([actor.share.remote() for actor in actors]),
            "argument": lambda: engines.call("read", tensors),
            "peer": put_and_get,
        }
        return in_turns(
            {name: lambda a=a: median_seconds(a, at_least=3) for name, a in actions.items()},
            rounds=3,
        )


def hook_seconds(ray):
    """Importing and running it, in new workers. A whole start varies by more than that."""

    def run_hook():
        import importlib
        import sys

        assert "safeproc" not in sys.modules
        start = time.perf_counter()
        importlib.import_module("safeproc.ray").setup_hook()
        return time.perf_counter() - start

    task = ray.remote(max_calls=1, runtime_env={"env_vars": {"NEW_WORKERS": "1"}})(run_hook)
    return statistics.median(ray.get(task.remote()) for _ in range(7))


def main():
    with local_ray(num_cpus=4, object_store_memory=2 << 30) as ray:
        hook, small, large = hook_seconds(ray), small_calls(ray), weights(ray)
    stored = "ray.put and ray.get", large["peer"]
    cases = [
        ("small call", small["ours"], "plain actor call", small["peer"], within, 1.2),
        ("256 MiB to two actors, by broadcast", large["broadcast"], *stored, faster, 5),
    ]
    rows = [
        [what, duration(ours), f"{peer}, {duration(theirs)}", ratio(ours, theirs, target)]
        for what, ours, peer, theirs, ratio, target in cases
    ]
    argument = large["argument"]
    ratio = f"{large['peer'] / argument:.1f}x faster"
    rows.append(["256 MiB to two ranks, as an argument", duration(argument), "the same", ratio])
    rows.append(["setup hook", duration(hook), "", f"(target 50 ms{', MISSED' * (hook > 0.05)})"])
    table("Ray", ["what", "safeproc", "peer", "ratio"], rows)


if __name__ == "__main__":
    main()
