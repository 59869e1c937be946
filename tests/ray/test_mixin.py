"""SafeActorMixin, in a cluster that has no setup hook."""

import asyncio
import dataclasses
import fcntl
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch

import safeproc
from safeproc.ray import SafeActorMixin

from harness import is_gone, wait_until
from probes import Probe, start_children


def test_the_actor_is_bootstrapped_however_its_class_is_written(ray, start_actor):
    def look():
        worker = safeproc.current_worker()
        draws = torch.rand(()).item(), np.random.rand(), random.random()
        return worker.threads, torch.get_num_threads(), draws

    class Base:
        def __init__(self):  # which never calls super().__init__
            self.seen = look()

    class MixinLast(Base, SafeActorMixin):
        def report(self):
            return self.seen

        def count(self, stop):
            for number in range(stop):  # noqa: UP028  (Ray sends values in)
                yield number

    @dataclasses.dataclass
    class Generated(SafeActorMixin):
        size: int
        seen: tuple = dataclasses.field(default_factory=look)

        def report(self):
            return self.seen

    class NoInit(SafeActorMixin):
        async def report(self):
            return look()

        async def count(self):
            yield 0

    class Replica:  # as Ray Serve builds a deployment
        def report(self):
            return MixinLast().seen

    actors = [
        start_actor(MixinLast, num_cpus=2),
        start_actor(Generated, 3, num_cpus=0.5),
        start_actor(NoInit),
        start_actor(Replica),
    ]
    reports = ray.get([actor.report.remote() for actor in actors])
    assert [report[:2] for report in reports] == [(2, 2), (1, 1), (1, 1), (1, 1)]
    assert len({number for report in reports for number in report[2]}) == 12
    assert ray.get(list(actors[0].count.remote(2))) == [0, 1]
    assert ray.get(list(actors[2].count.remote())) == [0]
    with pytest.raises(safeproc.SafeprocError, match="no worker"):
        MixinLast()  # outside Ray the class is as it was written


@pytest.mark.parametrize("leave_visible", ["", "1"])
def test_each_actor_picks_its_own_gpu(ray, start_actor, leave_visible):
    """The decision alone: Ray's GPUs are made up, so the index is caught on its way to torch."""

    class Actor:
        def chosen(self):
            from safeproc import worker
            from safeproc.ray._resources import assigned_device

            picked = []
            worker._pick_device = lambda device, index, _: (
                picked.append(index) or torch.device("cpu")
            )
            assigned_device()
            visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            return len(visible), visible[picked[0]]

    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    options = {"runtime_env": {"env_vars": variables}} if leave_visible else {}
    actors = [start_actor(Actor, num_gpus=1, **options) for _ in range(2)]
    seen = 2 if leave_visible else 1
    assert sorted(ray.get([a.chosen.remote() for a in actors])) == [(seen, "0"), (seen, "1")]


@pytest.mark.parametrize("kind", ["sync", "threaded", "async"])
def test_an_actor_runs_engines_of_its_own(ray, start_actor, kind):
    def handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    class Sync(SafeActorMixin):
        def work(self):
            before = handlers()
            with safeproc.launch(Probe, world_size=2) as engines:
                ranks = engines.call("run", torch.distributed.get_rank)
            main = threading.current_thread() is threading.main_thread()
            return ranks, handlers() == before, main

    class Async(SafeActorMixin):
        async def work(self):
            before = handlers()
            with await asyncio.to_thread(safeproc.launch, Probe, world_size=2) as engines:
                # Rank 0 is held until the loop has gone on to call rank 1.
                ranks = await asyncio.gather(
                    *(rank.acall("run", meet_and_name) for rank in engines)
                )
            return ranks, handlers() == before, False

    def meet_and_name():
        torch.distributed.barrier()
        return torch.distributed.get_rank()

    options = {"max_concurrency": 3} if kind == "threaded" else {}
    actor = start_actor(Async if kind == "async" else Sync, **options)
    assert ray.get(actor.work.remote()) == ([0, 1], True, kind == "sync")


def test_an_async_actor_is_bootstrapped_again_after_a_restart(ray, start_actor):
    class Actor(SafeActorMixin):
        async def look(self):
            return os.getpid(), safeproc.current_worker().threads, torch.get_num_threads()

    actor = start_actor(Actor, num_cpus=2, max_restarts=1, max_task_retries=-1)
    first, *before = ray.get(actor.look.remote())
    os.kill(first, signal.SIGKILL)
    second, *after = ray.get(actor.look.remote(), timeout=90)
    assert first != second and before == after == [2, 2]


@pytest.mark.parametrize("method", ["auto", "fork"])
def test_engines_die_with_their_actor_and_never_block_its_restart(
    ray, start_actor, method, tmp_path
):
    class Locker(Probe):
        def __init__(self):
            self.file = open(tmp_path / "lock", "w")  # noqa: SIM115
            fcntl.flock(self.file, fcntl.LOCK_EX)

    class Owner(SafeActorMixin):
        def __init__(self):
            self.engines = safeproc.launch(Locker, start_method=method, start_timeout=60)

        def family(self):
            # ray.kill also kills a fork's keeper, which is what would end the rank's children.
            children = self.engines[0].call("run", start_children) if method == "auto" else []
            return [safeproc.current_worker() and os.getpid(), *self.engines.pids, *children]

    actor = start_actor(Owner, max_restarts=1, max_task_retries=-1)
    first = ray.get(actor.family.remote())
    os.kill(first[0], signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, first)))
    second = ray.get(actor.family.remote(), timeout=90)
    ray.kill(actor)
    wait_until(lambda: all(map(is_gone, second)))
