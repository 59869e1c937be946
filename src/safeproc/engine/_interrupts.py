"""A signal can strike between any two steps. These keep it from doing harm there."""

from __future__ import annotations

import contextlib
import operator
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """The first Ctrl-C waits for the block's end. A signal mask would not hold in other threads."""
    usual, struck = signal.default_int_handler, []
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: struck.append(signal.signal(signal.SIGINT, usual)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if struck:
            raise KeyboardInterrupt


def has_interrupted(*functions: Callable[..., Any]) -> bool:
    """Whether this is a signal handler above one of `functions`, or above the use of a future."""
    uses = Future.result, Future.exception, Future.done, Future.add_done_callback, wait
    codes = {function.__code__ for function in (*functions, *uses)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def send_to_all(send: Callable[[int], object], ranks: Sequence[int]) -> None:
    """Ctrl-C must not leave some ranks a request ahead. `Server.is_new` sorts out the repeats."""
    try:
        for rank in ranks:
            send(rank)
    except BaseException:
        for rank in ranks:
            send(rank)
        raise


class _Condition(threading.Condition):
    """Straight to the lock: Ctrl-C in the Python wrappers would leave it held for good."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()  # or the caller's release would hide the interrupt
            raise


def new_future() -> Future[Any]:
    """One that the supervisor can finish, wherever its reader was interrupted."""
    future: Future[Any] = Future()
    future._condition = _Condition()
    future.set_running_or_notify_cancel()  # a rank cannot skip what the others run
    return future
