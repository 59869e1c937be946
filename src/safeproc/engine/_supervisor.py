"""Sends calls to a crew, and watches over it: deaths, deadlines, restarts and the end."""

from __future__ import annotations

import collections
import copy
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ..errors import DeadlineError, RemoteError, SafeprocError, WorkerDiedError
from ._farewell import Farewell
from ._interrupts import has_interrupted, new_future
from ._ledger import NEVER, Call, Health, Ledger
from ._protocol import BUILD, DROP, Crew, Death, Patience, Plan, Request

TICK_SECONDS = 0.1
FIRST_NOTICE_SECONDS = 10.0

_NO_FRAMES = (b"",)
_logger = logging.getLogger("safeproc")


class Supervisor:
    """One thread does all the watching. `_lock` makes every rank see the same order of calls."""

    def __init__(self, plan: Plan, recipe: Sequence[Any], new_crew: Callable[[], Crew]) -> None:
        self.plan = plan
        self.ranks = range(plan.world_size)
        self.deaths: list[SafeprocError] = []  # what ended each crew that streams may have used
        self.started: Future[None] = new_future()
        self._recipe, self._new_crew = recipe, new_crew
        self._restarts_left = plan.max_restarts
        self._ledger = Ledger(plan.world_size)
        self._ids = itertools.count(1)
        self._lock: Any = threading.RLock()  # which knows its owner
        self._direct_lane = threading.Lock()
        self._backlog: dict[int, tuple[Call, Request, Sequence[Any]]] | None = None  # by id
        self._dropped: collections.deque[tuple[Sequence[int], int]] = collections.deque()
        self._end: SafeprocError | None = None  # what every later call raises
        self._doomed: Crew | None = None
        self._close_by = NEVER
        self._close_error: BaseException | None = None
        self._pid = os.getpid()
        self.ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safeproc-engines", daemon=True)
        self._start_crew()
        try:
            self._thread.start()
        except RuntimeError:
            self.crew.close()
            raise

    # For the callers' threads.

    def run(self, call: Call, action: int, subject: str, frames: Sequence[Any]) -> Any:
        """One caller at a time reads its own replies, which spares it two thread switches."""
        if threading.get_ident() == self._thread.ident:
            raise SafeprocError("a future's callback must not wait for a call; use submit there")
        taken: list[bool] = []
        try:
            if self._backlog is None:
                # In one step, or Ctrl-C could strike between taking the lane and knowing it.
                taken += map(self._direct_lane.acquire, (False,))
            if True in taken:
                return self._run_direct(call, action, subject, frames)
        finally:
            if True in taken:
                self._direct_lane.release()
        return self.submit(call, action, subject, frames).result()

    def submit(
        self, call: Call, action: int, subject: Any, frames: Sequence[Any] = _NO_FRAMES
    ) -> Future[Any]:
        future = call.with_future()
        self._post(call, action, subject, frames)
        return future

    def drop_stream(self, ranks: Sequence[int], stream_id: int) -> None:
        """Takes no lock, since the garbage collector may call it."""
        self._dropped.append((ranks, stream_id))

    def set_deadline(self, call: Call, deadline: float) -> None:
        call.deadline = min(call.deadline, deadline)
        if deadline < time.monotonic() + TICK_SECONDS:
            self.crew.wake()

    def health(self, rank: int, stall_after: float) -> Health:
        crew = self.crew
        if self._end is not None:
            closed = not isinstance(self._end, WorkerDiedError)
            return Health(rank, crew.pids[rank], "closed" if closed else "dead")
        if self._backlog is not None:
            return Health(rank, crew.pids[rank], "restarting")
        self._collect_unclaimed()
        return self._ledger.health(rank, crew.pids[rank], crew.is_stopped(rank), stall_after)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise SafeprocError("these engines belong to the process that launched them")
        if self._end is not None:
            raise copy.copy(self._end)

    def request_restart(self) -> None:
        with self._lock:
            self.check_open()
            if self._backlog is None:
                if not self._restarts_left:
                    raise SafeprocError(
                        f"no restart is left of max_restarts={self.plan.max_restarts}"
                    )
                self.deaths.append(WorkerDiedError("the ranks were ended by restart()"))
                self._backlog, self._doomed = {}, self.crew
        self.crew.wake()

    def request_close(self, timeout: float) -> None:
        if os.getpid() == self._pid:
            self._close_by = min(self._close_by, time.monotonic() + timeout)
            self.crew.wake()

    def close(self, timeout: float) -> BaseException | None:
        """Gives, once, what went wrong in an engine's own clean-up."""
        self.request_close(timeout)
        if os.getpid() != self._pid or threading.get_ident() == self._thread.ident:
            return None
        if has_interrupted(Supervisor.run, Supervisor.submit):
            return None  # the end needs what that call holds, so it comes after the handler
        try:
            if not self.ended.wait(min(timeout + 30, threading.TIMEOUT_MAX)):
                return SafeprocError(f"{self.plan.name} did not close: is a callback blocking?")
        except KeyboardInterrupt:
            self.request_close(0)
            self.ended.wait(5)
            raise
        self._thread.join(1)
        error, self._close_error = self._close_error, None
        return error

    def close_at_exit(self, timeout: float) -> None:
        if error := self.close(timeout):
            _logger.error("%s", error)

    def _run_direct(self, call: Call, action: int, subject: str, frames: Sequence[Any]) -> Any:
        try:
            self._post(call, action, subject, frames)
            while not call.done:
                if self._backlog is not None:
                    time.sleep(0.005)  # a restart began just now
                elif answer := self.crew.receive_direct():
                    self._ledger.settle(*answer)
        finally:
            self._ledger.claim(call)
        if call.error is not None:
            raise call.error
        return call.result()

    def _post(self, call: Call, action: int, subject: Any, frames: Sequence[Any]) -> None:
        if self._end is not None or os.getpid() != self._pid:
            self.check_open()
        if self._lock._is_owned():
            raise SafeprocError("a signal handler cannot call while another call is being sent")
        with self._lock:
            if self._end is not None:
                self.check_open()
            if self._dropped:
                self._send_drops()
            self._send(call, action, subject, frames)
        if call.deadline != NEVER:
            self.set_deadline(call, call.deadline)

    def _send(
        self, call: Call, action: int, subject: Any = "", frames: Sequence[Any] = _NO_FRAMES
    ) -> None:
        call.id = 0 if action == BUILD else next(self._ids)  # so it goes ahead of the backlog
        request = Request(call.id, action, subject, call.future is None)
        try:
            self._ledger.pending[call.id] = call
            if self._backlog is None or action == BUILD:
                self._ledger.note_sent(call)
                self.crew.send(call.ranks, request, frames)
            else:
                self._backlog[call.id] = call, request, [bytes(frame) for frame in frames]
        except BaseException:
            self._ledger.claim(call)  # or `close` would wait for its reply
            raise

    def _send_drops(self) -> None:
        while self._dropped:
            ranks, stream_id = self._dropped.popleft()
            call = Call("a stream's clean-up", ranks, False, NEVER)
            call.with_future().add_done_callback(_log_remote_error)
            self._send(call, DROP, stream_id)

    def _collect_unclaimed(self) -> None:
        """Direct replies whose caller has left. They may hold shared memory."""
        if self._ledger.answered != self._ledger.sent and self._direct_lane.acquire(False):
            try:
                while (
                    self._end is None
                    and self._backlog is None
                    and (answer := self.crew.receive_direct(wait=False))
                ):
                    self._ledger.settle(*answer)
            finally:
                self._direct_lane.release()

    # For the supervisor's thread.

    def _run(self) -> None:
        try:
            while self._end is None and self._close_by == NEVER:
                self._step()
            if self._end is None:
                self._wind_down()
        except BaseException as error:
            failure = SafeprocError(f"the engines could not be kept running: {error!r}")
            failure.__cause__ = error
            self._stop_crew(failure, final=True)
        finally:
            self._recipe = ()
            self.ended.set()

    def _start_crew(self) -> None:
        self._starting_since, self._notice_after = time.monotonic(), FIRST_NOTICE_SECONDS
        deadline = self._starting_since + self.plan.start_timeout
        self._build: Call | None = Call(
            f"the start of {self.plan.name}", self.ranks, False, deadline
        )
        self._build.with_future()
        self.crew = self._new_crew()
        try:
            self._send(self._build, BUILD, "", self._recipe)
        except BaseException:
            self.crew.close()
            raise
        if not self._restarts_left:
            self._recipe = ()

    def _step(self) -> None:
        if self._doomed is self.crew:
            self._recover(self.deaths[-1])
            return
        if death := self._next_death():
            self._recover(death.error())
            return
        self._expire_calls()
        self._collect_unclaimed()
        if self._dropped:
            with self._lock:
                self._send_drops()
        if self._build is not None:
            self._follow_start(self._build)

    def _next_death(self) -> Death | None:
        """Settle replies for up to one tick."""
        soonest = min((call.deadline for call in self._ledger.calls()), default=NEVER)
        for event in self.crew.poll(max(0, min(TICK_SECONDS, soonest - time.monotonic()))):
            if isinstance(event, Death):
                return event
            self._ledger.settle(*event)
        return None

    def _expire_calls(self) -> None:
        now, ledger = time.monotonic(), self._ledger
        due = [c for c in ledger.calls() if c.deadline <= now and ledger.claim(c)]
        stacks: dict[int, str] = {}
        for call in due:
            if call.echo is not None:
                call.finish(call.echo)
                continue
            late = call.late_ranks()
            if self._backlog and self._backlog.pop(call.id, None):
                text = f"{call.label} was not sent: its deadline passed during a restart"
                call.finish(DeadlineError(text, late))
                continue
            if unknown := [rank for rank in late if rank not in stacks]:
                stacks.update(zip(unknown, self.crew.stacks(unknown), strict=True))
            for rank in late:
                ledger.overdue[rank] = max(ledger.overdue[rank], call.id)
            call.finish(self._deadline_error(call.label, late, [stacks[rank] for rank in late]))

    def _deadline_error(self, label: str, late: list[int], stacks: list[str]) -> DeadlineError:
        text, pids = f"{label} timed out waiting for ranks {late}", self.crew.pids
        for rank, stack in zip(late, stacks, strict=True):
            text += f"\n\nrank {rank} (pid {pids[rank]}):\n{stack}"
        return DeadlineError(text, late)

    def _follow_start(self, build: Call) -> None:
        if build.error is not None:
            self._recover(build.error)
        elif build.done:
            self._build = None
            with self._lock:
                for call, request, frames in (self._backlog or {}).values():
                    if not call.done:
                        self._ledger.note_sent(call)
                        self.crew.send(call.ranks, request, frames)
                self._backlog = None
            if not self.started.done():
                self.started.set_result(None)
        elif (waited := time.monotonic() - self._starting_since) > self._notice_after:
            self._notice_after *= 2
            late = ", ".join(f"rank {r} (pid {self.crew.pids[r]})" for r in build.late_ranks())
            _logger.warning("%s is still waiting for %s after %.0f s", build.label, late, waited)

    def _recover(self, error: Any) -> None:
        if self.started.done() and self._restarts_left:
            _logger.warning("restarting %s: %s", self.plan.name, error)
            self._stop_crew(error, final=False)
            self._restarts_left -= 1
            self._start_crew()
            return
        if self.started.done() and self.plan.max_restarts:
            text = f"giving up after {self.plan.max_restarts} restarts: {error}"
            details = (getattr(error, name, None) for name in ("rank", "pid", "exitcode"))
            error = WorkerDiedError(text, *details)
        self._stop_crew(error, final=True)

    def _stop_crew(self, error: SafeprocError, final: bool, patience: Patience = None) -> None:
        with self._lock:
            if self._backlog is None:  # or the restart has begun, and new streams wait for it
                self.deaths.append(error)
            if final:
                self._end = error
            elif self._backlog is None:
                self._backlog = {}
            waiting = () if final else self._backlog or ()
            lost = [c for c in self._ledger.calls() if c.id not in waiting]
            self._ledger.forget_ranks()
        for call in lost:
            self._ledger.finish(call, copy.copy(error))
        # A direct caller leaves within moments, unless a signal handler is running above it.
        lane_is_free = self._direct_lane.acquire(timeout=1)
        try:
            self.crew.close(patience)
        finally:
            if lane_is_free:
                self._direct_lane.release()
            if not self.started.done():
                self.started.set_exception(error)

    def _wind_down(self) -> None:
        """Calls that were sent get their turn first, and then each engine may clean up."""
        with self._lock:
            self._end = closed = SafeprocError("the engines are closed")
        if self._build is not None or self._backlog is not None:
            self._stop_crew(closed, final=True)
            return
        farewells = [Farewell(rank, self._send) for rank in self.ranks]
        while self._ledger.pending and time.monotonic() < self._close_by:
            if death := self._next_death():
                farewells[death.rank].note_death(death, self._ledger, time.monotonic())
            self._expire_calls()
            for each in farewells:
                each.advance(time.monotonic())
        unfinished, now = [each for each in farewells if not each.over], time.monotonic()
        if short := [each.rank for each in unfinished if not each.had_time(now)]:
            _logger.warning("ranks %s of %s had no time to clean up", short, self.plan.name)
        if errors := [each.clean_up_error for each in farewells if each.clean_up_error is not None]:
            self._close_error = errors[0]
        elif late := [each.rank for each in unfinished if each.had_time(now)]:
            self._close_error = self._deadline_error("close", late, self.crew.stacks(late))
        self._stop_crew(closed, final=True, patience=lambda: self._close_by - time.monotonic())


def _log_remote_error(future: Future[Any]) -> None:
    if isinstance(error := future.exception(), RemoteError):
        _logger.warning("%s", error)
