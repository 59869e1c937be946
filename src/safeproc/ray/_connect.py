"""`connect`: one process group over actors and engines that exist already."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..errors import DeadlineError, RemoteError, WorkerDiedError
from . import _members
from ._extra import import_ray
from ._members import LONGEST_SECONDS, Node, Rendezvous
from ._payloads import agree_with_rays_pickler
from ._private_ray import CALL_METHOD
from ._resources import bootstrap_actor

_default_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # made here, so they may be replaced


@dataclasses.dataclass
class _Member:
    identity: object
    label: str
    run: Callable[..., concurrent.futures.Future[Any]]  # a function and its arguments
    engine: Any = None

    def restarts_after(self, error: BaseException) -> bool:
        """Ray sends a lost call to a restarted actor again, but engines do not."""
        died = self.engine is not None and isinstance(error, WorkerDiedError)
        return died and self.engine.health().state != "dead"


def connect(
    actors: Iterable[Any],
    seed: int | None = None,
    *,
    name: str | None = None,
    timeout: float | None = 120,
) -> None:
    """Give the actors ranks, in this order, and a default process group.

    With `name`, they join a second group instead, and keep their ranks, seeds and default groups.
    Inside them it is `safeproc.ray.group(name)`. Engine handles may stand among the actors, each
    for its ranks. Connecting again replaces the group.
    """
    from ..broadcast import _seconds_of as seconds_of
    from ..process import checked_seed

    members = list(_members_of(actors))
    if not members:
        raise ValueError("connect needs at least one actor")
    if len({member.identity for member in members}) < len(members):
        raise ValueError(f"give each actor once, not {[member.label for member in members]}")
    if not isinstance(name, str | None):
        raise TypeError(f"a group's name must be a string, not {name!r}")
    if name is not None and seed is not None:
        raise ValueError("a named group leaves the random streams alone, so it takes no seed")
    seed = None if seed is None else checked_seed(seed)
    seconds = LONGEST_SECONDS if timeout is None else min(seconds_of(timeout), LONGEST_SECONDS)
    deadline = time.monotonic() + seconds

    # Nobody waits for anybody until all have shown that they are there.
    callers_node = _members.this_node()
    for _ in range(2):  # one that came early may have died while the last was awaited
        arrivals = _run_everywhere(members, deadline, _arrive, name, callers_node)
    nodes, port = [node for node, _ in arrivals], arrivals[0][1]
    left = max(deadline - time.monotonic(), 1)
    rendezvous = Rendezvous(nodes[0].address, port, len(members), left, seed, name)
    _run_everywhere(members, time.monotonic() + left, _join, rendezvous, nodes)


def _members_of(actors: Iterable[Any]) -> Iterator[_Member]:
    from ..engine import EngineHandle

    ray = import_ray()
    for actor in [actors] if isinstance(actors, EngineHandle | ray.actor.ActorHandle) else actors:
        if isinstance(actor, ray.actor.ActorHandle):
            yield _Member(actor, repr(actor), functools.partial(_run_in_actor, actor))
        elif isinstance(actor, EngineHandle):
            for one in map(actor.options(timeout=None)._only, actor._ranks):
                run = functools.partial(_run_in_engine, one)
                yield _Member((one._client, *one._ranks), repr(one), run, one)
        else:
            raise TypeError(f"connect takes actor handles and engine handles, not {actor!r}")


def _run_in_actor(actor: Any, function: Callable[..., Any], *args: Any) -> Any:
    # An actor that is restarting is worth waiting for, but a rendezvous cannot be joined twice.
    call = getattr(actor, CALL_METHOD).options(max_task_retries=-1 if function is _arrive else 0)
    return call.remote(lambda _: function(*args)).future()


def _run_in_engine(engine: Any, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return engine._run(function, *args)
    except WorkerDiedError as error:  # reported with its rank in this group, like a later death
        failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
        failed.set_exception(error)
        return failed


def _run_everywhere(
    members: list[_Member], deadline: float, function: Callable[..., Any], *args: Any
) -> list[Any]:
    ray = import_ray()
    futures = [member.run(function, rank, *args) for rank, member in enumerate(members)]
    concurrent.futures.wait(futures, deadline - time.monotonic(), "FIRST_EXCEPTION")
    for rank, future in enumerate(futures):
        if error := future.done() and future.exception():
            if function is _arrive and members[rank].restarts_after(error):
                # All arrive again, since its siblings restart too. Rank 0 keeps only its last
                # port, so its two calls must not overlap.
                if concurrent.futures.wait(futures[:1], deadline - time.monotonic()).not_done:
                    break
                return _run_everywhere(members, deadline, function, *args)
            who = f"rank {rank}, {members[rank].label},"
            if isinstance(error, ray.exceptions.RayActorError | WorkerDiedError):
                raise WorkerDiedError(f"{who} is dead: {error}", rank) from error
            raise RemoteError(f"{who} could not connect: {error}", rank) from error
    if late := [rank for rank, future in enumerate(futures) if not future.done()]:
        who = "; ".join(f"rank {rank}, {members[rank].label}" for rank in late)
        why = "it may be busy, or waiting for resources"
        raise DeadlineError(f"connect timed out waiting for {who}: {why}", late)
    return [future.result() for future in futures]


def _arrive(rank: int, name: str | None, callers_node: Node) -> tuple[Node, int]:
    import torch.distributed as dist

    from .. import worker

    if name is None and dist.is_initialized() and dist.group.WORLD not in _default_groups:
        raise ValueError("it has a default process group already; pass name= for a second one")
    agree_with_rays_pickler()
    if name is None and worker._current is None:
        bootstrap_actor()
    # A local engine is no Ray worker, but it is where its owner is.
    node = _members.this_node() if import_ray().is_initialized() else callers_node
    return node, _members.listen(node) if rank == 0 else 0


def _join(rank: int, rendezvous: Rendezvous, nodes: list[Node]) -> None:
    import torch.distributed as dist

    if rendezvous.name is None and dist.is_initialized():
        dist.destroy_process_group()
    _members.join(rendezvous, rank, nodes[rank])
    if rendezvous.name is None:
        _default_groups.add(dist.group.WORLD)
