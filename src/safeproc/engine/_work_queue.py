"""A thread that runs jobs in order, so that the driver never has to wait for one."""

from __future__ import annotations

import collections
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_STUCK_SECONDS = 0.25


class WorkQueue:
    _thread: threading.Thread

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: collections.deque[tuple[Callable[..., object], Any]] = collections.deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._closed = False
        self._start_thread()

    def put(self, job: Callable[..., object], *args: Any, first: bool = False) -> None:
        """After `close`, the caller runs the job."""
        (self._jobs.appendleft if first else self._jobs.append)((job, args))
        if self._closed:
            while self._run_next():
                pass
        else:
            self._wake.put(None)

    def overtake_if_stuck(self) -> None:
        """Leave a slow job to its thread, and go on with the others on a new one."""
        since = self._busy_since
        if self._jobs and since is not None and time.monotonic() - since > _STUCK_SECONDS:
            self._busy_since, stuck = None, self._thread
            try:
                self._start_thread()
            except RuntimeError:
                self._thread = stuck

    def close(self) -> None:
        """The jobs that wait still run."""
        self._closed = True
        self._wake.put(None)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def join(self, timeout: float) -> None:
        if not self.is_current():
            self._thread.join(timeout)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        me = threading.current_thread()
        while self._thread is me:
            closed, self._busy_since = self._closed, time.monotonic()
            if not self._run_next():
                self._busy_since = None
                if closed:
                    return
                self._wake.get()

    def _run_next(self) -> bool:
        with contextlib.suppress(IndexError):
            job, args = self._jobs.popleft()
            try:
                job(*args)
            except BaseException:
                logging.getLogger("safeproc").exception("%r failed", job)
            return True
        return False
