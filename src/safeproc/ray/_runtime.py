"""The runtime whose ranks are Ray actors in one placement group."""

from __future__ import annotations

import contextlib
import logging
import secrets
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from .._multiprocessing import is_in_shared_memory
from ..codec import _dump as dump
from ..engine import INLINE_LIMIT, Body, Death, Plan, Watcher, to_body
from ..process import describe_exit, is_stopped, log_levels, read_at_start
from . import _placement
from ._extra import import_ray
from ._members import LONGEST_SECONDS, Rendezvous, this_node
from ._payloads import InObjectStore, agree_with_rays_pickler
from ._private_ray import session
from ._rank import EngineRank, Place

ray = import_ray()

_NODE_SECONDS = 5.0  # for an answer from another node
_END_SECONDS = 10.0
_PLACEMENT_SECONDS = 0.02
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

_strategies = ray.util.scheduling_strategies
_Actor = ray.remote(EngineRank)
_on_node = ray.remote(num_cpus=0, max_retries=0)(lambda look, place: look(place))


class RayRuntime:
    needs_recipe = True

    def __init__(self, plan: Plan, num_cpus: float | None, num_gpus: float | None) -> None:
        self._plan, self._needs = plan, _placement.needs_of(plan, num_cpus, num_gpus)
        self._session = session()
        agree_with_rays_pickler()
        if not _placement.could_ever_fit(self._needs, plan.world_size):  # unless the cluster grows
            lacking = _placement.shortage(self._needs, plan.world_size)
            logging.getLogger("safeproc").warning("%s is waiting for Ray: %s", plan.name, lacking)

    def start(self) -> RayRanks:
        if session() != self._session:
            raise RuntimeError("Ray was shut down")
        return RayRanks(self._plan, self._needs)

    def reduce_for_start(self, obj: Any) -> Any:
        if is_in_shared_memory(obj):
            text = "Ray's actors get copies of the shared tensors among the arguments of %s"
            warnings.warn(text % self._plan.name, stacklevel=1)
        return NotImplemented

    def store(self, frames: Sequence[Any]) -> tuple[Body, object]:
        """Large arguments go through the object store, and so cross to each node once."""
        if sum(map(len, frames)) <= INLINE_LIMIT or session() != self._session:
            return to_body(frames, None), None
        stored = InObjectStore(frames)
        return to_body(dump(stored), None), stored

    def close(self) -> None:
        """Each generation has released its own resources."""


class RayRanks:
    """Each actor runs one task for its whole life, and takes its commands over TCP.

    An actor's tasks would not do: between two of them it can run no step and no event loop.
    """

    def __init__(self, plan: Plan, needs: dict[str, float]) -> None:
        self._plan, self._needs, self._session, self._node = plan, needs, session(), this_node()
        self._actors: list[Any] = []
        self._arrivals: list[Future[Place]] = [Future() for _ in range(plan.world_size)]
        self._tasks: list[Future[Any]] = [*self._arrivals]  # each rank's latest
        self._sockets: list[socket.socket] = []
        self._unreachable: dict[int, str] = {}
        self._stopping: Future[None] = Future()
        self._thread: threading.Thread | None = None
        self._group = ray.util.placement_group([needs] * plan.world_size, strategy="PACK")

    def _place_ranks(self) -> None:
        """A node's ranks get consecutive numbers, since neighbours talk the most."""
        while True:
            if not self._is_live():  # any call to Ray would start a new one
                return
            if (table := ray.util.placement_group_table(self._group))["state"] == "CREATED":
                break
            if wait([self._stopping], _PLACEMENT_SECONDS).done:
                return
        nodes = [node for _, node in sorted(table["bundles_to_node_id"].items())]
        for rank, bundle in enumerate(_placement.by_node(nodes)):
            self._add_actor(rank, bundle)

    def _add_actor(self, rank: int, bundle: int) -> None:
        plan = self._plan
        env = dict(plan.env[rank])
        # Only these need a worker of their own. Ray would expand a "$" in the others.
        early = {name: value or "" for name, value in env.items() if read_at_start(name)}
        actor = _Actor.options(
            num_cpus=self._needs.get("CPU", 0),
            num_gpus=self._needs.get("GPU", 0),
            scheduling_strategy=_strategies.PlacementGroupSchedulingStrategy(self._group, bundle),
            **({"runtime_env": {"env_vars": early}} if early else {}),
        ).remote(plan.name, rank, log_levels(), env)
        self._actors.append(actor)
        hosting = rank == 0 and (plan.world_size > 1 or plan.process_group)
        self._arrivals[rank] = self._tasks[rank] = actor.arrive.remote(hosting).future()

    def _place(self, rank: int) -> Place | None:
        arrival = self._arrivals[rank]
        return arrival.result() if arrival.done() and not arrival.exception() else None

    def _is_live(self) -> bool:
        return session() == self._session

    @property
    def pids(self) -> list[int | None]:
        places = map(self._place, range(len(self._arrivals)))
        return [place.pid if place else None for place in places]

    def watch(self, watcher: Watcher) -> None:
        thread = threading.Thread(None, self._connect, "safeproc-ray", [watcher], daemon=True)
        thread.start()
        self._thread = thread

    def _connect(self, watcher: Watcher) -> None:
        try:
            self._place_ranks()
        except Exception as error:
            self._arrivals[-1].set_exception(error)  # the last rank has no actor yet
        waiting: set[Future[Any]] = set(self._arrivals)
        while waiting:
            done = wait([self._stopping, *waiting], 1, FIRST_COMPLETED).done
            if self._stopping.done():
                return
            failed = [self._arrivals.index(each) for each in done if each.exception()]
            if failed or not self._is_live():
                watcher.lost(min(failed, default=0))
                return
            waiting -= done
        plan, first, token = self._plan, self._arrivals[0].result(), secrets.token_bytes(32)
        # The owner's deadline comes first.
        timeout = min(plan.start_timeout + _END_SECONDS, LONGEST_SECONDS)
        where = first.node.address, first.rendezvous_port
        rendezvous = Rendezvous(*where, plan.world_size, timeout, plan.seed)
        for rank, actor in enumerate(self._actors):
            self._tasks[rank] = task = actor.serve.remote(plan, rendezvous, token).future()
            task.add_done_callback(lambda _, rank=rank: watcher.lost(rank))
            place = self._arrivals[rank].result()
            address = place.node.address, place.port
            try:
                link = socket.create_connection(address, _NODE_SECONDS)
                self._sockets.append(link)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                link.sendall(token)
            except OSError as error:
                self._unreachable[rank] = f"cannot be reached at {address}: {error}"
                watcher.lost(rank)
                return
            watcher.connected(rank, link.fileno(), link.fileno(), None)

    def explain(self, rank: int) -> Death:
        task, deadline = self._tasks[rank], time.monotonic() + _END_SECONDS
        while not task.done() and self._is_live() and time.monotonic() < deadline:
            wait([task], 0.1)
        if not self._is_live():
            return Death(rank, self.pids[rank], None, "is gone: Ray was shut down")
        if not task.done():
            account = self._unreachable.get(rank, "has lost its connection")
            return Death(rank, self.pids[rank], None, account)
        if task.exception() is None:
            return Death(rank, self.pids[rank], None, "has ended")
        crash = self._look([rank], Place.crash_report)[0] or ""
        # Ray does not pass the exit code on, but the report names a crash's signal.
        heading = crash.partition("\n")[0].replace("-", " ")
        code = next((-n for n in _CRASHES if str(signal.strsignal(n)) in heading), None)
        account = describe_exit(code) if code else f"is gone: {task.exception()}"
        return Death(rank, self.pids[rank], code, f"{account}\n{crash}".rstrip())

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        reason = "(no stack: the actor is still starting, or its node did not answer)"
        if (
            self._is_live()
            and not any(self.pids)
            and ray.util.placement_group_table(self._group)["state"] == "PENDING"
        ):
            reason = f"(not placed: {_placement.shortage(self._needs, self._plan.world_size)})"
        return [stack or reason for stack in self._look(ranks, Place.stacks)]

    def _look(self, ranks: Sequence[int], look: Callable[[Place], str]) -> list[str | None]:
        """Run `look` on each rank's node, since a stuck or dead actor cannot answer."""
        seen, asked = {}, {}
        for rank in ranks:
            place = self._place(rank)
            if place and place.node == self._node:
                with contextlib.suppress(OSError):
                    seen[rank] = look(place)
            elif place and self._is_live():
                there = _strategies.NodeAffinitySchedulingStrategy(place.node.id, soft=False)
                task = _on_node.options(scheduling_strategy=there).remote(look, place)
                asked[task.future()] = rank
        done = wait(asked, _NODE_SECONDS).done
        seen |= {asked[future]: future.result() for future in done if not future.exception()}
        return [seen.get(rank) for rank in ranks]

    def is_stopped(self, rank: int) -> bool:
        place = self._place(rank)
        return place is not None and place.node == self._node and is_stopped(place.pid)

    def stop(self, seconds_left: Callable[[], float] | None = None) -> None:
        """An actor does not exit by itself, so there is nothing to wait for."""
        if self._stopping.done():
            return
        self._stopping.set_result(None)
        if self._thread is not None:
            self._thread.join()
        with contextlib.ExitStack() as sockets:
            for link in self._sockets:
                sockets.enter_context(link)
            if self._is_live():
                self._end_actors()

    def _end_actors(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)
        places = filter(None, map(self._place, range(len(self._arrivals))))
        deadline = time.monotonic() + _END_SECONDS
        for place in (place for place in places if place.node == self._node):
            while place.is_running() and time.monotonic() < deadline:
                time.sleep(0.005)
