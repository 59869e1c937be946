"""The one place that deals with Ctrl-C and other signal handlers.

Python runs them in the main thread, between any two steps. They cannot harm the supervisor, which
only the driver's thread touches: a caller hands a call over with one append, and the driver takes
no lock that a caller can hold. That leaves the three cases here.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .._private_cpython import make_interruptible


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """While the first ranks are started, which a fork needs the caller's own thread for.

    The first Ctrl-C waits for the block's end. A signal mask would not hold in other threads.
    """
    usual, interrupts = signal.default_int_handler, []
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(signal.signal(signal.SIGINT, usual)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if interrupts:
            raise KeyboardInterrupt


def close_or_hurry(close: Callable[[float], Any], timeout: float) -> Any:
    """Ctrl-C during a close ends the ranks at once, and is raised when they are gone."""
    try:
        return close(timeout)
    except KeyboardInterrupt:
        close(0)
        raise


class InterruptibleFuture(Future[Any]):
    """Another thread can finish it, wherever its reader was interrupted."""

    def __init__(self) -> None:
        super().__init__()
        make_interruptible(self)
