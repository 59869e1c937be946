"""The thread that feeds events to the supervisor, and carries out its effects.

Whatever can block goes to another thread, and comes back as an event.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..errors import SafeprocError
from . import _effects as effects
from ._call import Call, Outcome
from ._generation import Generation
from ._loop import EventLoop
from ._plan import Plan
from ._protocol import Reply
from ._runtime import Death, Ranks, Runtime
from ._supervisor import State, Supervisor
from ._work_queue import WorkQueue

T = TypeVar("T")

_TICK_SECONDS = 0.25  # the longest sleep, which makes up for a wake-up that Ctrl-C cut off
_STOP_SECONDS = 30.0  # beyond a close's timeout
_LAST_JOBS_SECONDS = 5.0
_LOG_SECONDS = 0.05

_logger = logging.getLogger("safeproc")


class Driver:
    """Takes over `ranks`, the first generation. `on_restart` gets a generation's number."""

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        ranks: Ranks,
        supervisor: Supervisor,
        on_failure: Callable[[Any], object] | None,
    ) -> None:
        self.plan, self.runtime, self.ranks, self.supervisor = plan, runtime, ranks, supervisor
        self.on_restart: Callable[[int], object] = lambda generation: None
        self._on_failure = on_failure
        self._waiting_for_end: list[queue.SimpleQueue[None]] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            effects.Send: self._send,
            effects.Admit: self._admit,
            effects.Deliver: self._deliver,
            effects.DumpStacks: self._dump_stacks,
            effects.Restart: self._restart,
            effects.RunOnRestart: self._run_on_restart,
            effects.ReportFailure: self._report_failure,
            effects.Log: self._log,
            effects.LogSlowStart: self._log_slow_start,
            effects.Stop: self._stop,
        }
        with contextlib.ExitStack() as undo:
            undo.callback(ranks.stop)
            self._loop = EventLoop(self._apply_effects)
            self.post = self._loop.post
            undo.callback(self._loop.close)
            self._queues: list[WorkQueue] = []
            for name in ("control", "results", "callbacks"):
                self._queues.append(WorkQueue(f"safeproc-{name}"))
                undo.callback(self._queues[-1].close)
            self._control, self.results, self.callbacks = self._queues
            self._generation = self._new_generation()
            undo.callback(self._generation.end)
            ranks.watch(self._generation)
            self._thread = threading.Thread(target=self._run, name="safeproc-driver", daemon=True)
            self._thread.start()
            undo.pop_all()

    # For other threads.

    def ask(self, question: Callable[[], T]) -> T:
        """Run `question` on the driver's thread, after all that was posted before."""
        if threading.current_thread() is self._thread:
            raise SafeprocError("a finalizer cannot use the engines here")
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        self.post(lambda: answers.put(question()))
        return answers.get()

    @property
    def has_ended(self) -> bool:
        return self.supervisor.state is State.ENDED

    def cancel_unless_running(self, call: Call) -> bool:
        calls = self.supervisor.calls

        def cancel() -> bool:
            if possible := calls.can_withdraw(call):
                calls.cancel(call, time.monotonic())
            return possible

        return self.ask(cancel)

    def request_close(self, timeout: float) -> None:
        self.post(self.supervisor.close, time.monotonic() + timeout)

    def close(self, timeout: float) -> Outcome | None:
        """Gives, once, what went wrong in an engine's own clean-up."""
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.request_close(timeout)
        if threading.current_thread() is self._thread or self._control.is_current():
            return None  # a finalizer or a log handler must not wait for its own thread
        self.post(self._tell_when_ended, ended)
        try:
            ended.get(timeout=min(timeout + _STOP_SECONDS, threading.TIMEOUT_MAX))
        except queue.Empty:
            return Outcome(error=SafeprocError(f"the ranks of {self.plan.name} could not be ended"))
        self._thread.join(1)
        for each in self._queues:
            each.join(_LAST_JOBS_SECONDS)
        failure, self.supervisor.close_failure = self.supervisor.close_failure, None
        return failure

    # The driver's thread.

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # from a dead rank's pipe
        supervisor, deadline = self.supervisor, 0.0
        while supervisor.state is not State.ENDED:
            try:
                # A deadline counts only once the replies from before it have been read.
                now = time.monotonic()
                self._loop.run_once(max(0, min(_TICK_SECONDS, deadline - now)))
                if deadline <= now:
                    supervisor.tick(now)
                    self._apply_effects()
                deadline = supervisor.next_deadline()
                self.results.overtake_if_stuck()
            except Exception as error:
                self.post(supervisor.driver_failed, error)
        self._loop.close()
        for each in self._queues:
            each.close()
        for ended in self._waiting_for_end:
            ended.put(None)

    def _apply_effects(self) -> None:
        waiting = self.supervisor.effects
        while waiting:
            effect = waiting.popleft()
            self._handlers[type(effect)](effect)

    def _tell_when_ended(self, ended: queue.SimpleQueue[None]) -> None:
        self._waiting_for_end.append(ended)
        if self.supervisor.state is State.ENDED:
            ended.put(None)

    def _new_generation(self) -> Generation:
        return Generation(self._loop, self.plan.world_size, self._on_reply, self._on_lost)

    def _on_reply(self, rank: int, reply: Reply) -> None:
        self.supervisor.received(rank, reply, time.monotonic())
        self._apply_effects()

    def _on_lost(self, rank: int) -> None:
        generation = self._generation

        def explain() -> None:
            if not generation.ended:
                self.post(report, self.ranks.explain(rank))

        def report(death: Death) -> None:
            generation.read(rank)  # what it said before it died comes first
            if not generation.ended:
                self.supervisor.died(death, time.monotonic())

        self._in_control_thread(explain)

    def _in_control_thread(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:
                self.post(self.supervisor.driver_failed, error)

        self._control.put(run)

    # Effects.

    def _send(self, effect: effects.Send) -> None:
        self._generation.send(effect.ranks, effect.command)

    def _admit(self, effect: effects.Admit) -> None:
        call, calls = effect.call, self.supervisor.calls
        if call.done:
            return
        try:
            self.store(call, call.receiver.frames)
        except Exception as error:
            calls.finish(call, Outcome(error=error))
        else:
            call.receiver.frames = None
            call.receiver.admitted(None)
        calls.admit(time.monotonic())

    def store(self, call: Call, arguments: Sequence[Any]) -> None:
        call.bodies, call.leases = zip(*map(self.runtime.store, arguments), strict=True)

    def _deliver(self, effect: effects.Deliver) -> None:
        call, outcome = effect.call, effect.outcome
        if (receiver := call.receiver) is None:
            return
        if not outcome.is_item:
            call.receiver = None
            if receiver.frames is not None:
                receiver.frames = None
                receiver.admitted(outcome.error)
        receiver.deliver(outcome)

    def _dump_stacks(self, effect: effects.DumpStacks) -> None:
        def dump() -> None:
            stacks = dict.fromkeys(effect.ranks, "(no stack)")
            try:
                pids = self.ranks.pids
                for rank, stack in zip(effect.ranks, self.ranks.stacks(effect.ranks), strict=True):
                    stacks[rank] = f"rank {rank} (pid {pids[rank]}):\n{stack}"
            finally:
                self.post(lambda: self.supervisor.stacks_dumped(stacks, time.monotonic()))

        self._control.put(dump)

    def _restart(self, effect: effects.Restart) -> None:
        self._generation.end()
        self._generation = generation = self._new_generation()

        def restart() -> None:
            self.ranks.stop()
            effect.leases = None
            if not generation.ended:
                self.ranks = self.runtime.start()
                self.ranks.watch(generation)

        self._in_control_thread(restart)

    def _stop(self, effect: effects.Stop) -> None:
        self._generation.end()

        def seconds_left() -> float:
            return self.supervisor.close_by - time.monotonic()

        def stop() -> None:
            try:
                self.ranks.stop(seconds_left if effect.graceful else None)
                effect.leases = None
                self.runtime.close()
            finally:
                self.post(self.supervisor.stopped)

        self._control.put(stop)

    def _run_on_restart(self, effect: effects.RunOnRestart) -> None:
        def run() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])  # for the hook's children
            failure = None
            try:
                self.on_restart(effect.generation)
            except BaseException as error:
                failure = error
            self.post(
                lambda: self.supervisor.restored(effect.generation, failure, time.monotonic())
            )

        threading.Thread(target=run, name="safeproc-on-restart", daemon=True).start()

    def _report_failure(self, effect: effects.ReportFailure) -> None:
        if self._on_failure is not None:
            self.callbacks.put(self._on_failure, effect.error)

    def _log_slow_start(self, effect: effects.LogSlowStart) -> None:
        states = [f"pid {pid}" if pid else "no process yet" for pid in self.ranks.pids]
        late = ", ".join(f"rank {rank} ({states[rank]})" for rank in effect.ranks)
        text = f"the start of {self.plan.name} is still waiting for {late}"
        self._log(effects.Log(logging.WARNING, f"{text} after {effect.seconds:.0f} s"))

    def _log(self, effect: effects.Log) -> None:
        """A handler may block, or use the engines. A quick one has its line before any caller."""
        logged = threading.Event()
        self.callbacks.put(_logger.log, effect.level, "%s", effect.text)
        self.callbacks.put(logged.set)
        logged.wait(_LOG_SECONDS)
