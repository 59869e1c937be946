import enum
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import broadcast
from safeproc.ray import SafeActorMixin, _connect, _members, connect

from harness import wait_until
from probes import Probe, strike, wait_for_file


@pytest.fixture
def member():
    class Member(SafeActorMixin):
        def run(self, function, *args):
            return function(*args)

    return Member


def test_ranks_seeds_and_a_group_that_a_restart_can_rejoin(ray, start_actor, member):
    def look():
        worker = safeproc.current_worker()
        draws = broadcast.all_gather_object(torch.rand(()).item())
        return worker.rank, worker.world_size, dist.get_rank(), draws, os.getpid()

    actors = [start_actor(member, max_restarts=1) for _ in range(2)]
    connect(actors, seed=7)
    first = ray.get([actor.run.remote(look) for actor in actors])
    with safeproc.launch(Probe, world_size=2, seed=7) as engines:
        draws = engines.call("run", lambda: torch.rand(()).item())
    assert [each[:4] for each in first] == [(0, 2, 0, draws), (1, 2, 1, draws)]

    os.kill(first[0][-1], signal.SIGKILL)
    connect(reversed(actors), seed=7)
    second = ray.get([actor.run.remote(look) for actor in actors])
    assert [each[:4] for each in second] == [(1, 2, 1, draws), (0, 2, 0, draws)]


def test_a_named_group_joins_a_trainer_to_engines(ray, start_actor, member, runtime):
    def sync(value):
        group = safeproc.ray.group("weights")
        weights = broadcast.broadcast_into({"w": torch.full((1 << 18,), value)}, group=group)
        dist.all_reduce(total := torch.ones(1), group=group)
        own = safeproc.current_worker().rank, dist.is_initialized() and dist.get_world_size()
        return weights["w"].mean().item(), group.rank(), total.item(), own

    trainer = start_actor(member)
    with safeproc.launch(Probe, world_size=2, runtime=runtime) as engines:
        with pytest.raises(safeproc.RemoteError, match=r"(?s)rank [12].*pass name="):
            connect([trainer, engines])
        connect([trainer, engines], name="weights")
        sent = trainer.run.remote(sync, 5.0)
        assert engines.call("run", sync, 0.0) == [(5, 1, 3, (0, 2)), (5, 2, 3, (1, 2))]
        assert ray.get(sent) == (5, 0, 3, (0, False))
        with pytest.raises(safeproc.RemoteError, match=r"named 'wieghts', but in \['weights'\]"):
            engines.call("run", safeproc.ray.group, "wieghts")


def test_engines_whose_death_is_noticed_late_are_waited_for_if_they_restart(
    start_actor, member, runtime, monkeypatch
):
    def connect_past_a_death():
        """Rank 0 arrives and listens, and rank 1 dies with the request unread."""
        victims = [engines.pids[1]]
        os.kill(victims[0], signal.SIGSTOP)

        def ask_the_trainer(*args):
            if victims:
                engines[0].call("echo")
                os.kill(victims.pop(), signal.SIGKILL)
            return run_in_actor(*args)

        monkeypatch.setattr(_connect, "_run_in_actor", ask_the_trainer)
        connect([engines, trainer], name="weights")

    trainer, run_in_actor = start_actor(member), _connect._run_in_actor
    with safeproc.launch(Probe, world_size=2, runtime=runtime, max_restarts=1) as engines:
        connect_past_a_death()
        assert engines.call("run", lambda: safeproc.ray.group("weights").size()) == [3, 3]
        with pytest.raises(safeproc.WorkerDiedError, match=r"rank 1, <Probe .* is dead: giving up"):
            connect_past_a_death()
        with pytest.raises(safeproc.WorkerDiedError, match="rank 1, <Probe") as caught:
            connect([trainer, engines[0]], name="weights")
        assert caught.value.rank == 1


def test_an_engine_that_dies_after_it_arrived_is_waited_for(ray, start_actor, member, tmp_path):
    def is_listening():
        return engines[0].call("run", lambda: bool(_members._listeners))

    trainer = start_actor(member)
    with safeproc.launch(Probe, max_restarts=1) as engines, ThreadPoolExecutor(1) as pool:
        trainer.run.remote(wait_for_file, tmp_path / "go")
        # The handle's own timeout is not connect's.
        connected = pool.submit(connect, [engines.options(timeout=0), trainer], name="weights")
        try:
            wait_until(lambda: connected.done() or is_listening(), timeout=60)
            with pytest.raises(safeproc.WorkerDiedError):
                engines.call("run", strike, "SIGKILL")
        finally:
            (tmp_path / "go").touch()
        connected.result()
        assert engines.call("run", lambda: safeproc.ray.group("weights").size()) == [2]


def test_a_named_group_leaves_a_plain_actor_as_it_was_and_keeps_types(ray, start_actor):
    class Kind(enum.Enum):
        A = 1

    class Plain:
        def __init__(self):
            torch.manual_seed(7)
            torch.set_num_threads(2)

        def look(self):
            kind = broadcast.broadcast_object(Kind.A, group=safeproc.ray.group("g"))
            return kind is Kind.A, torch.initial_seed(), torch.get_num_threads()

        def knows(self, kind):
            return kind is Kind.A

    actors = [start_actor(Plain) for _ in range(2)]
    assert ray.get(actors[0].knows.remote(safeproc.ray.pack(Kind.A)))
    connect(actors, name="g")
    assert ray.get([actor.look.remote() for actor in actors]) == [(True, 7, 2)] * 2


def test_an_actor_that_is_dead_or_never_arrives_is_named(ray, start_actor, member):
    alive, dead = start_actor(member), start_actor(member)
    unplaced = start_actor(member, resources={"absent": 1})
    ray.kill(dead)
    with pytest.raises(safeproc.WorkerDiedError, match=dead._actor_id.hex()) as caught:
        connect([alive, dead])
    assert caught.value.rank == 1
    connect([alive], timeout=None)
    with pytest.raises(safeproc.DeadlineError, match=unplaced._actor_id.hex()) as caught:
        connect([unplaced, alive], timeout=3)
    assert caught.value.ranks == [0]
    assert ray.get(alive.run.remote(dist.get_world_size)) == 1

    for arguments, options, kind, text in [
        ([alive, alive], {}, ValueError, "once"),
        ([], {}, ValueError, "at least one"),
        ([member], {}, TypeError, "actor handles"),
        ([alive], {"seed": -1}, ValueError, "range"),
        ([alive], {"seed": 1, "name": "second"}, ValueError, "no seed"),
    ]:
        with pytest.raises(kind, match=text):
            connect(arguments, **options)
