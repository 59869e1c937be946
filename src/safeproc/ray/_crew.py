"""A crew of Ray actors in one placement group."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

from ..engine._interrupts import send_to_all
from ..engine._output import log_levels
from ..engine._protocol import BUILD, Answer, Crew, Death, Patience, Plan, Reply, Request
from ..process._child import describe_exit
from ..process._keeper import is_stopped
from . import _placement
from ._extra import import_ray
from ._meeting import LONGEST_SECONDS, Meeting, this_node
from ._payloads import agree_with_rays_pickler, from_message, to_message
from ._rank import EngineRank, Place

ray = import_ray()

_DIRECT_WAIT_SECONDS = 0.02
_NODE_SECONDS = 5.0  # for a look at a rank on another node
_END_SECONDS = 10.0
_DEAD = ray.core.generated.gcs_pb2.ActorTableData.DEAD
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

_strategies = ray.util.scheduling_strategies
_Actor = ray.remote(EngineRank)
_on_node = ray.remote(num_cpus=0, max_retries=0)(lambda look, place: look(place))


def crews(plan: Plan, num_cpus: float | None, num_gpus: float | None) -> Callable[[], Crew]:
    needs, session = _placement.needs_of(plan, num_cpus, num_gpus), _session()
    agree_with_rays_pickler()
    if not _placement.could_ever_fit(needs, plan.world_size):  # unless the cluster grows
        lacking = _placement.shortage(needs, plan.world_size)
        logging.getLogger("safeproc").warning("%s is waiting for Ray: %s", plan.name, lacking)
    return functools.partial(RayCrew, plan, needs, session)


def _session() -> object:
    """After `ray.shutdown()`, most calls to Ray would start a new cluster."""
    return ray.is_initialized() and ray._private.worker.global_worker.current_cluster_and_job


class RayCrew:
    def __init__(self, plan: Plan, needs: dict[str, float], session: object) -> None:
        if _session() != session:
            raise RuntimeError("Ray was shut down")
        self._plan, self._needs, self._session, self._node = plan, needs, session, this_node()
        self._direct: dict[Any, int] = {}  # by a reply's reference, its rank
        self._others: queue.SimpleQueue[tuple[int, Future[Any]] | None] = queue.SimpleQueue()
        self._build: Any = None
        self._dead: set[int] = set()
        self._actors: list[Any] = []
        self._arrivals: list[Future[Place]] = []
        self._group = ray.util.placement_group([needs] * plan.world_size, strategy="PACK")
        try:
            for rank in range(plan.world_size):
                self._add_actor(rank)
        except BaseException:
            self.close()
            raise

    def _add_actor(self, rank: int) -> None:
        actor = _Actor.options(
            num_cpus=self._needs.get("CPU", 0),
            num_gpus=self._needs.get("GPU", 0),
            scheduling_strategy=_strategies.PlacementGroupSchedulingStrategy(self._group, rank),
        ).remote(self._plan.name, rank, log_levels())
        self._actors.append(actor)
        hosting = rank == 0 and self._plan.world_size > 1
        self._arrivals.append(actor.arrive.remote(hosting).future())
        self._arrivals[rank].add_done_callback(lambda _: self.wake())

    def _place(self, rank: int) -> Place | None:
        arrival = self._arrivals[rank]
        return arrival.result() if arrival.done() and not arrival.exception() else None

    @property
    def pids(self) -> list[int | None]:
        places = map(self._place, range(len(self._arrivals)))
        return [place.pid if place else None for place in places]

    def send(self, ranks: Sequence[int], request: Request, frames: Sequence[Any]) -> None:
        if _session() != self._session:
            return  # `poll` reports it
        message = to_message((request.id, request.action, request.subject), frames)
        if type(message) is not bytes and (len(ranks) > 1 or request.action == BUILD):
            message = ray.put(message)
        if request.action == BUILD:
            self._build = message  # until rank 0's address is known
            return
        send_to_all(functools.partial(self._submit, message, request.direct), ranks)

    def _submit(self, message: Any, direct: bool, rank: int) -> None:
        reply = self._actors[rank].handle.remote(message)
        if direct:
            self._direct[reply] = rank
        else:
            self._leave_to_poll(rank, reply)

    def _leave_to_poll(self, rank: int, reply: Any) -> None:
        reply.future().add_done_callback(lambda done: self._others.put((rank, done)))

    def receive_direct(self, wait: bool = True) -> Answer | None:
        replies, seconds = list(self._direct.copy()), _DIRECT_WAIT_SECONDS * wait
        if not replies or _session() != self._session:
            time.sleep(seconds)
            return None
        if len(replies) > 1 and not (replies := ray.wait(replies, timeout=seconds)[0]):
            return None
        try:
            message = ray.get(replies[0], timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError:
            self._leave_to_poll(self._direct.pop(replies[0]), replies[0])
            return None
        self._direct.pop(replies[0], None)
        return _answer(message)

    def poll(self, timeout: float) -> Iterator[Answer | Death]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._others.get(timeout=timeout))
            events.extend(self._others.get() for _ in range(self._others.qsize()))
        causes: dict[int, object] = {}
        for rank, done in filter(None, events):
            if error := done.exception():
                causes.setdefault(rank, error)
            elif answer := _answer(done.result()):
                yield answer
        for rank in set(range(len(self._actors))) - self._dead:
            if cause := causes.get(rank) or self._idle_death(rank):
                self._dead.add(rank)
                yield self._death(rank, cause)
        if self._build and not self._dead and all(self.pids):
            self._start(self._build)

    def _idle_death(self, rank: int) -> object:
        if _session() != self._session:
            return "Ray was shut down"
        actor, arrival = self._actors[rank], self._arrivals[rank]
        if arrival.done() and not arrival.exception() and actor._get_local_state() == _DEAD:
            return actor.__ray_ready__.remote().future().exception(_END_SECONDS)
        return arrival.done() and arrival.exception()

    def _start(self, message: Any) -> None:
        self._build, plan, first = None, self._plan, self._arrivals[0].result()
        # The owner's deadline comes first.
        timeout = min(plan.start_timeout + _END_SECONDS, LONGEST_SECONDS)
        meeting = Meeting(first.node.address, first.port, plan.world_size, timeout, plan.seed)
        for rank, actor in enumerate(self._actors):
            actor.prepare.remote(plan, meeting)
            self._submit(message, direct=False, rank=rank)

    def _death(self, rank: int, cause: object) -> Death:
        crash = self._look([rank], Place.crash_report)[0] or ""
        # Ray does not pass the exit code on, but the report names a crash's signal.
        heading = crash.partition("\n")[0].replace("-", " ")
        code = next((-n for n in _CRASHES if str(signal.strsignal(n)) in heading), None)
        account = describe_exit(code) if code else f"is gone: {cause}"
        return Death(rank, self.pids[rank], code, f"{account}\n{crash}".rstrip())

    def wake(self) -> None:
        self._others.put(None)

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        reason = "(no stack: the actor is still starting, or its node did not answer)"
        if not any(self.pids) and ray.util.placement_group_table(self._group)["state"] == "PENDING":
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
            elif place and _session() == self._session:
                there = _strategies.NodeAffinitySchedulingStrategy(place.node.id, soft=False)
                task = _on_node.options(scheduling_strategy=there).remote(look, place)
                asked[task.future()] = rank
        done = wait(asked, _NODE_SECONDS).done
        seen |= {asked[future]: future.result() for future in done if not future.exception()}
        return [seen.get(rank) for rank in ranks]

    def is_stopped(self, rank: int) -> bool:
        place = self._place(rank)
        return place is not None and place.node == self._node and is_stopped(place.pid)

    def close(self, patience: Patience = None) -> None:
        """An actor does not leave by itself, so there is nothing to be patient for."""
        self._build = None
        if _session() != self._session:
            return
        for actor in self._actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)
        places = filter(None, map(self._place, range(len(self._arrivals))))
        deadline = time.monotonic() + _END_SECONDS
        for place in (place for place in places if place.node == self._node):
            while place.is_running() and time.monotonic() < deadline:
                time.sleep(0.005)


def _answer(message: Any) -> Answer | None:
    if message is None:
        return None  # to a request that was sent twice
    header, frames = from_message(message)
    return Reply(*header), frames
