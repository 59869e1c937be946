"""The owner's logic as a state machine: events come in as method calls, and effects go out.

It has no I/O, thread or clock. docs/architecture.md has the table of its states.
"""

from __future__ import annotations

import collections
import copy
import enum
import logging
from collections.abc import Sequence
from typing import Any

from ..errors import DeadlineError, SafeprocError, WorkerDiedError
from ._call import NEVER, Call, Outcome
from ._effects import (
    Deliver,
    DumpStacks,
    Effect,
    Log,
    LogSlowStart,
    ReportFailure,
    Restart,
    RunOnRestart,
    Send,
    Stop,
)
from ._pending import PendingCalls
from ._plan import Plan
from ._protocol import ALL_RANKS, BUILD, CLOSE, STEPS, Body, Command, Reply
from ._records import Health, Stats
from ._runtime import Death
from ._shutdown import Shutdown

FIRST_NOTICE_SECONDS = 10.0

_CLOSE_ID = -1


class State(enum.Enum):
    STARTING = enum.auto()
    RESTORING = enum.auto()
    RUNNING = enum.auto()
    CLOSING = enum.auto()
    STOPPING = enum.auto()
    ENDED = enum.auto()


class Supervisor:
    """`recipe` is the body of a BUILD command, and `receiver` gets the first build's outcome."""

    state: State

    def __init__(
        self, plan: Plan, recipe: tuple[Body, object], receiver: Any, restores: bool, now: float
    ) -> None:
        self.effects: collections.deque[Effect] = collections.deque()
        self.calls = PendingCalls(plan, self.effects)
        self.generation = 1
        self.error: SafeprocError | None = None  # what every later call raises
        self.close_by = NEVER
        self.close_failure: Outcome | None = None
        self._plan, self._recipe, self._restores = plan, recipe, restores
        self._ranks = range(plan.world_size)
        self._launched = False
        self._failure: BaseException = SafeprocError()  # what ended the last generation
        self._shutdown = Shutdown(plan.world_size)
        self._overdue: list[tuple[Call, list[int]]] = []  # with their late ranks, until the dump
        self._dumping = False
        self._earlier_steps = 0
        self._steps = [0] * plan.world_size
        self._start(now, receiver)

    # Events from callers.

    def submit(self, call: Call, now: float) -> None:
        error: BaseException | None = self.error
        if error is None and call.generation:
            if call.generation != self.generation:
                error = self._failure
            elif self.state is not State.RESTORING:
                call.generation = 0
        if error is None:
            self.calls.add(call, now)
        else:
            call.done = True
            self.effects.append(Deliver(call, Outcome(error=copy.copy(error))))

    def restart(self, now: float) -> SafeprocError | None:
        """Gives the reason if it cannot be done."""
        if self.state is State.RUNNING:
            if self.generation > self._plan.max_restarts:
                return SafeprocError(
                    f"no restart is left of max_restarts={self._plan.max_restarts}"
                )
            self._restart(WorkerDiedError("the ranks were ended by restart()"), now)
        return copy.copy(self.error)

    def close(self, deadline: float) -> None:
        """The calls that were sent get their turn, and then each engine may clean up."""
        self.close_by = min(self.close_by, deadline)
        if self.error is not None:
            return
        closed = SafeprocError("the engines are closed")
        if self.state is not State.RUNNING:
            self._stop(closed)
            return
        self.state, self.error = State.CLOSING, closed
        self.calls.fail(self.calls.blocked.values(), closed)
        self.calls.cancel_abandoned()
        self.effects.append(Send(self._ranks, Command(_CLOSE_ID, CLOSE, True)))
        self.calls.close_sent = True

    # Events from the ranks.

    def received(self, rank: int, reply: Reply, now: float) -> None:
        self._heard_at[rank] = now
        if reply.status == STEPS:
            self._steps[rank] = reply.id
        elif reply.id == _CLOSE_ID:
            self._shutdown.note_reply(rank, reply, now)
            self._stop_if_closed()
        elif reply.id in self.calls.sent:
            self.calls.note_reply(rank, reply, now)
            if self._build is not None and self._build.done:
                self._end_build(self._build, now)

    def died(self, death: Death, now: float) -> None:
        text = f"rank {death.rank} (pid {death.pid}) of {self._plan.name} {death.account}"
        error = WorkerDiedError(text, death.rank, death.pid, death.exitcode)
        if self.error is None:
            self._recover(error, now)
        elif self.state is State.CLOSING and self._shutdown.unfinished:
            if self._shutdown.note_death(death.rank, error):
                self.effects.append(Log(logging.WARNING, f"before its clean-up, {error}"))
                self.calls.forget_rank(death.rank, error, now)
            self._stop_if_closed()

    # Events from the driver.

    def tick(self, now: float) -> None:
        calls = self.calls
        for call in calls.deadlines.pop_due(now):
            if call.tentative is not None:
                calls.finish(call, call.tentative)
            elif call.id in calls.sent:
                self._expire(call, call.late_ranks())
            else:
                why = "during a restart" if call.id in calls.held else "while it waited for room"
                text = f"{call.method} was not sent: its deadline passed {why}"
                calls.finish(call, Outcome(error=DeadlineError(text, call.ranks)))
        calls.admit(now)
        if self._build is not None and self._build.done:
            self._end_build(self._build, now)
        if self._next_alarm() <= now:
            self._on_alarm(now)
        self._dump_stacks()

    def next_deadline(self) -> float:
        return min(self.calls.deadlines.earliest(), self._next_alarm())

    def stacks_dumped(self, stacks: dict[int, str], now: float) -> None:
        overdue, self._overdue, self._dumping = self._overdue, [], False
        for call, late in overdue:
            if not stacks.keys() >= set(late):
                self._overdue.append((call, late))
                continue
            text = f"{call.method} timed out waiting for ranks {late} of {self._plan.name}"
            error = DeadlineError("\n\n".join([text, *(stacks[rank] for rank in late)]), late)
            if call.action == CLOSE:
                self.close_failure = Outcome(error=error)
            elif not call.done:
                self.calls.finish(call, Outcome(error=error))
        self.tick(now)

    def restored(self, generation: int, error: BaseException | None, now: float) -> None:
        if self.state is not State.RESTORING or generation != self.generation:
            return
        if error is None:
            self._run(now)
        else:
            failure = SafeprocError(f"on_restart failed: {error!r}")
            failure.__cause__ = error
            self._recover(failure, now)

    def driver_failed(self, error: BaseException) -> None:
        """The driver or the runtime has failed, so a restart is no cure."""
        failure = SafeprocError(f"the engines could not be kept running: {error!r}")
        failure.__cause__ = error
        if self.error is None:
            self._give_up(failure)
        elif self.state is State.CLOSING:
            self._stop(self.error)

    def stopped(self) -> None:
        self.state = State.ENDED

    # Questions.

    def health(
        self, rank: int, pid: int | None, stopped: bool, stall_after: float, now: float
    ) -> Health:
        if self.error is not None and self.error is not self._failure:
            return Health(rank, pid, "closed")
        if self.state is not State.RUNNING:
            culprit = getattr(self._failure, "rank", None)
            reason = str(self._failure) if culprit in (rank, None) else f"ended with rank {culprit}"
            return Health(rank, pid, "dead" if self.error else "restarting", reason=reason)
        owed = [call for call in self.calls.sent.values() if call.owes(rank)]
        if not owed:
            return Health(rank, pid, "stalled" if stopped else "idle")
        seconds = now - max(self._heard_at[rank], min(call.asked_at for call in owed))
        stalled = stopped or seconds > stall_after or any(call.expired for call in owed)
        return Health(rank, pid, "stalled" if stalled else "busy", seconds)

    def stats(self) -> Stats:
        calls, steps = self.calls, self._earlier_steps + max(self._steps)
        waiting = calls.submitted - calls.ended
        return Stats(self.generation - 1, calls.ended, waiting, calls.bytes, steps)

    # Transitions.

    def _start(self, now: float, receiver: Any = None) -> None:
        self.state = State.STARTING
        self._heard_at = [now] * len(self._ranks)
        self._earlier_steps += max(self._steps)
        self._steps = [0] * len(self._ranks)
        self._since, self._notice_after = now, FIRST_NOTICE_SECONDS
        build = Call(BUILD, f"the start of {self._plan.name}", self._ranks, ALL_RANKS, False)
        build.id, build.receiver = next(self.calls.ids), receiver
        build.bodies, build.leases = [self._recipe[0]], self._recipe[1]
        if self.generation > self._plan.max_restarts:
            self._recipe = b"", None
        self._build: Call | None = build
        self.calls.deadlines.set(build, now + self._plan.start_timeout)
        self.calls.send(build, now)

    def _end_build(self, build: Call, now: float) -> None:
        self._build = None
        if build.error is not None:
            self._recover(copy.copy(build.error), now)
        elif self._launched and self._restores:
            self.state, self._since = State.RESTORING, now
            self.effects.append(RunOnRestart(self.generation))
        else:
            self._run(now)

    def _run(self, now: float) -> None:
        self.state, self._launched = State.RUNNING, True
        self.calls.release_held(now)

    def _recover(self, error: Any, now: float) -> None:
        limit = self._plan.max_restarts
        if self._launched and self.generation <= limit:
            self._restart(error, now)
            self.effects.append(ReportFailure(copy.copy(error)))
        elif self._launched and limit:
            details = (getattr(error, name, None) for name in ("rank", "pid", "exitcode"))
            self._give_up(WorkerDiedError(f"giving up after {limit} restarts: {error}", *details))
        else:
            self._give_up(error)

    def _restart(self, error: SafeprocError, now: float) -> None:
        self.effects.append(Log(logging.WARNING, f"restarting {self._plan.name}: {error}"))
        self._failure = error
        self.effects.append(Restart(self._forget_ranks(error)))
        self.generation += 1
        self._start(now)
        self.calls.admit(now)

    def _give_up(self, error: SafeprocError) -> None:
        self._failure = error
        if self._launched:  # or `launch` raises it
            self.effects.append(Log(logging.ERROR, str(error)))
            self.effects.append(ReportFailure(copy.copy(error)))
        self._stop(error)

    def _stop_if_closed(self) -> None:
        if self.state is State.CLOSING and not self._shutdown.unfinished:
            assert self.error is not None
            self._stop(self.error)

    def _stop(self, error: SafeprocError) -> None:
        graceful = self.state is State.CLOSING
        self.state, self.error, self._recipe = State.STOPPING, error, (b"", None)
        self.close_failure = self._shutdown.failure
        calls = self.calls
        leases = self._forget_ranks(error)
        calls.fail([*calls.held.values(), *calls.blocked.values()], error)
        self.effects.append(Stop(leases, graceful))

    def _forget_ranks(self, error: SafeprocError) -> object:
        """Overdue calls need their stacks now, while the ranks are still there."""
        if self._overdue:
            self._dumping = False
            self._dump_stacks()
        leases, self._build = self.calls.forget_ranks(error), None
        return leases

    # Time.

    def _expire(self, call: Call, late: Sequence[int]) -> None:
        call.expired = True
        self._overdue.append((call, list(late)))

    def _dump_stacks(self) -> None:
        """One dump serves all the calls that have expired by its end."""
        if self._overdue and not self._dumping:
            self._dumping = True
            ranks = {rank for _, late in self._overdue for rank in late}
            self.effects.append(DumpStacks(sorted(ranks)))

    def _next_alarm(self) -> float:
        if self.state is State.RUNNING:
            return NEVER
        if self.state is State.STARTING:
            return self._since + self._notice_after
        if self.state is State.RESTORING:
            return self._since + self._plan.start_timeout
        return self.close_by if self.state is State.CLOSING else NEVER

    def _on_alarm(self, now: float) -> None:
        if self._build is not None:
            self._notice_after = 2 * (now - self._since)
            self.effects.append(LogSlowStart(self._build.late_ranks(), now - self._since))
        elif self.state is State.RESTORING:
            text = f"on_restart did not return within start_timeout={self._plan.start_timeout:g}"
            self._recover(DeadlineError(text), now)
        else:
            stuck = self._shutdown.stuck_ranks(now)
            if short := sorted(self._shutdown.unfinished - set(stuck)):
                text = f"ranks {short} of {self._plan.name} had no time to clean up"
                self.effects.append(Log(logging.WARNING, text))
            if stuck and self._shutdown.failure is None:
                self._expire(Call(CLOSE, "close", stuck, ALL_RANKS, False), stuck)
            assert self.error is not None
            self._stop(self.error)
