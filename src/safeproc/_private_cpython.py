"""Every use of a private name of CPython. tests/test_private_names.py fails when one changes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import subprocess
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from multiprocessing import process, reduction, resource_tracker, util
from typing import Any

_multiprocessing: Any = process
_tracking: Any = resource_tracker
_util: Any = util

CachedFunction: Any = functools._lru_cache_wrapper


def interpreter_flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()


def forget_exit_hooks() -> None:
    """In a fork, as they are its parent's to run. Its own queues must still be flushed."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in [*finalize._registry.values()]:
        inherited.atexit = False
    finalize._registered_with_atexit = False  # so that the fork's own first one registers again
    atexit.register(_util._exit_function)


def join_threads() -> None:
    """Wait for them as the interpreter's exit does."""
    threading._shutdown()  # type: ignore[attr-defined]


def forget_multiprocessing_parent() -> None:
    """Or a daemon's fork could start no child, and would take its parent's for its own."""
    _multiprocessing.current_process()._config.pop("daemon", None)
    _multiprocessing._children = set()


def run_process(child: Any, parent_sentinel: int) -> int:
    """Run a `multiprocessing.Process` in this process."""
    return int(child._bootstrap(parent_sentinel=parent_sentinel))


@contextlib.contextmanager
def inheriting() -> Iterator[None]:
    """While a child unpickles its arguments. Managers' proxies look at this."""
    current = _multiprocessing.current_process()
    current._inheriting = True
    try:
        yield
    finally:
        del current._inheriting


def multiprocessing_reducers() -> dict[type, Any]:
    return reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined,no-any-return]


def multiprocessing_logging() -> tuple[bool, bool]:
    """Whether it logs at all, and whether to stderr."""
    return _util._logger is not None, _util._log_to_stderr


def set_multiprocessing_logging(state: tuple[bool, bool]) -> None:
    if state[0]:
        util.log_to_stderr() if state[1] else util.get_logger()


def replace_pipe(queue: Any, reader: Any, writer: Any) -> None:
    """Of a multiprocessing queue that has not been used yet."""
    queue._reader.close()
    queue._writer.close()
    queue._reader, queue._writer = reader, writer
    if hasattr(queue, "_reset"):
        queue._reset()
    else:
        queue._poll = reader.poll


def resource_tracker_fd() -> int | None:
    return _tracking._resource_tracker._fd  # type: ignore[no-any-return]


def use_resource_tracker(fd: int) -> None:
    _tracking._resource_tracker._fd = fd


def semaphore_at(address: int) -> Any:
    """multiprocessing's wrapper costs a fifth of a ctypes call, and its waits heed Ctrl-C."""
    import _multiprocessing

    wrapper: Any = _multiprocessing.SemLock
    return wrapper._rebuild(address, 1, wrapper.SEM_VALUE_MAX, None)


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


def make_interruptible(future: Future[Any]) -> None:
    future._condition = _Condition()
