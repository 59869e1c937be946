"""How a call's outcomes reach its caller: a thread that waits, a future, or an asyncio task."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import queue
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

import torch

from ..errors import DeadlineError, RemoteError, SafeprocError
from ..process import accelerator_module
from ..tensors import _accelerator_type as accelerator_type
from ._bodies import decode
from ._call import Call, Outcome
from ._interrupts import InterruptibleFuture
from ._protocol import ALL_RANKS
from ._work_queue import WorkQueue

END = object()  # the value that follows a stream's last item


def _decode_result(body: Any, device: torch.device | None) -> Any:
    """Warns if that is what starts the accelerator here, which can happen only once."""
    if device is not None or type(body) is int or (is_started := _start_check())():
        return decode(body, device)
    value = decode(body)
    if is_started():
        text = (
            f"a result's tensor has started {accelerator_type()} in this process, which takes "
            "memory on its current device and rules out later forks; choose where results land "
            'with options(device="cpu")'
        )
        with contextlib.suppress(RuntimeWarning):  # as an error, it would cost the result
            warnings.warn(text, RuntimeWarning, stacklevel=1)
    return value


@functools.cache
def _start_check() -> Callable[[], bool]:
    return getattr(accelerator_module(), "is_initialized", lambda: True)


def error_of(outcome: Outcome) -> BaseException | None:
    if outcome.error is not None and outcome.cause:
        with contextlib.suppress(Exception):  # the text has it all
            outcome.error.__cause__ = cause = decode(outcome.cause, torch.device("cpu"))
            if isinstance(cause, SafeprocError) and cause.incomplete:
                outcome.error.incomplete = True  # type: ignore[attr-defined]
    return outcome.error


class Receiver:
    """`deliver` runs on the driver's thread, so it must leave all decoding to another."""

    frames: Sequence[Any] | None = None  # the arguments, as views, while they wait for room
    owner: object = None  # keeps the engines open meanwhile

    def __init__(self, call: Call, single: bool) -> None:
        call.receiver = self
        self._method, self._is_stream = call.method, call.is_stream
        self._device = call.device
        self._ranks = call.ranks if call.reply == ALL_RANKS else (call.reply,)
        self._single = single or call.reply != ALL_RANKS

    def deliver(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def admitted(self, error: BaseException | None) -> None:
        """The wait for room is over."""

    def _value_of(self, outcome: Outcome) -> Any:
        if outcome.error is not None:
            error_of(outcome)
            raise outcome.error
        if self._is_stream and not outcome.is_item:
            return END
        values = []
        try:
            for body in outcome.bodies:
                values.append(_decode_result(body, self._device))
        except Exception as cause:
            rank = self._ranks[len(values)]
            text = f"rank {rank}'s result of {self._method} could not be decoded here: {cause!r}"
            raise RemoteError(text, rank) from cause
        return values[0] if self._single else values


class ThreadReceiver(Receiver):
    """The thread that waits does its own decoding."""

    def __init__(self, call: Call, single: bool) -> None:
        super().__init__(call, single)
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()

    def deliver(self, outcome: Outcome) -> None:
        self._outcomes.put(outcome)

    def get(self) -> Any:
        return self._value_of(self._outcomes.get())


class CallFuture(InterruptibleFuture):
    """It can be cancelled only while that keeps its call from running."""

    def __init__(self, withdraw: Callable[[], bool], callbacks: WorkQueue) -> None:
        super().__init__()
        self._withdraw, self._callbacks = withdraw, callbacks

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        return self.cancelled() or (not self.done() and self._withdraw() and super().cancel())

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Callbacks have a thread of their own, so a slow one holds up no result."""
        callbacks = self._callbacks
        super().add_done_callback(fn if self.done() else lambda done: callbacks.put(fn, done))


class FutureReceiver(Receiver):
    def __init__(self, call: Call, single: bool, future: CallFuture, results: WorkQueue) -> None:
        super().__init__(call, single)
        self._future, self._results = future, results
        self.admission: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def admitted(self, error: BaseException | None) -> None:
        self.admission.put(error)

    def deliver(self, outcome: Outcome) -> None:
        self._results.put(self._finish, outcome, first=type(outcome.error) is DeadlineError)

    def _finish(self, outcome: Outcome) -> None:
        future = self._future
        if type(outcome.error) is CancelledError:
            Future.cancel(future)
            future.set_running_or_notify_cancel()
        elif error := error_of(outcome):
            future.set_exception(error)
        else:
            try:
                future.set_result(self._value_of(outcome))
            except BaseException as error:
                future.set_exception(error)


class TaskReceiver(Receiver):
    """Decodes away from the event loop, which a large result would block."""

    def __init__(self, call: Call, single: bool, results: WorkQueue) -> None:
        super().__init__(call, single)
        self._results, self._loop = results, asyncio.get_running_loop()
        self._wakeups = _wakeups.get(self._loop) or _wakeups.setdefault(self._loop, _Wakeups())
        # By their number, since a slow one may be overtaken while it is decoded.
        self._decoded: dict[int, tuple[Any, BaseException | None]] = {}
        self._delivered = self._taken = 0
        self._waiter: asyncio.Future[None] | None = None

    def deliver(self, outcome: Outcome) -> None:
        if outcome.error is None and type(outcome.bodies[-1]) is int and len(outcome.bodies) == 1:
            self._decode(self._delivered, outcome)  # there is nothing to decode
        else:
            late = type(outcome.error) is DeadlineError
            self._results.put(self._decode, self._delivered, outcome, first=late)
        self._delivered += 1

    async def get(self) -> Any:
        while self._taken not in self._decoded:
            self._waiter = self._loop.create_future()
            await self._waiter
        value, error = self._decoded.pop(self._taken)
        self._taken += 1
        if error is not None:
            raise error
        return value

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _decode(self, number: int, outcome: Outcome) -> None:
        try:
            self._decoded[number] = self._value_of(outcome), None
        except BaseException as error:
            self._decoded[number] = None, error
        self._wakeups.add(self._loop, self)


class _Wakeups:
    """Wakes a loop once for all the items of a step, since each wake-up is a system call."""

    def __init__(self) -> None:
        self._due: collections.deque[TaskReceiver] = collections.deque()
        self._scheduled = False

    def add(self, loop: asyncio.AbstractEventLoop, receiver: TaskReceiver) -> None:
        self._due.append(receiver)
        if not self._scheduled or loop.is_closed():
            self._scheduled = True
            try:
                loop.call_soon_threadsafe(self._run)
            except RuntimeError:  # the loop is closed
                self._due.clear()

    def _run(self) -> None:
        self._scheduled = False
        while self._due:
            self._due.popleft().wake()


_wakeups: weakref.WeakKeyDictionary[Any, _Wakeups] = weakref.WeakKeyDictionary()
