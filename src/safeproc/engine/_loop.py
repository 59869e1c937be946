"""The driver's event loop: jobs from other threads, and descriptors that are ready."""

from __future__ import annotations

import collections
import os
import select
import threading
from collections.abc import Callable
from typing import Any

from ..process import Descriptor


class EventLoop:
    """`after_each` runs after every job and handler."""

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._after_each = after_each
        self._jobs: collections.deque[tuple[Callable[..., object], Any]] = collections.deque()
        self._handlers: dict[int, dict[int, Callable[[], None]]] = {}  # by descriptor and event
        self._asleep = self._closed = False
        self._late_jobs = threading.RLock()
        waker = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self._waker: Descriptor | None = waker
        self._epoll = select.epoll()
        self._epoll.register(waker.fd, select.EPOLLIN | select.EPOLLET)  # so it is never read

    def post(self, job: Callable[..., object], *args: Any) -> None:
        """For any thread, a signal handler or a finalizer. The append is the whole handover."""
        self._jobs.append((job, args))
        if self._closed:
            self._run_late_jobs()
        elif self._asleep and (waker := self._waker):
            self._asleep = False
            os.eventfd_write(waker.fd, 1)

    def watch(self, fd: int, event: int, handler: Callable[[], None]) -> None:
        register = self._epoll.modify if fd in self._handlers else self._epoll.register
        self._handlers.setdefault(fd, {})[event] = handler
        register(fd, sum(self._handlers[fd]))

    def unwatch(self, fd: int, event: int) -> None:
        if self._handlers.get(fd, {}).pop(event, None):
            if self._handlers[fd]:
                self._epoll.modify(fd, sum(self._handlers[fd]))
            else:
                del self._handlers[fd]
                self._epoll.unregister(fd)

    def unwatch_all(self) -> None:
        while self._handlers:
            self._epoll.unregister(self._handlers.popitem()[0])

    def run_once(self, timeout: float) -> None:
        jobs = self._jobs
        self._asleep = True
        ready = self._epoll.poll(0 if jobs else timeout, len(self._handlers) + 1)
        self._asleep = False
        for fd, events in ready:
            for event, handler in [*self._handlers.get(fd, {}).items()]:
                if events & (event | select.EPOLLHUP | select.EPOLLERR) and fd in self._handlers:
                    handler()
                    self._after_each()
        for _ in range(len(jobs)):
            job, args = jobs.popleft()
            job(*args)
            self._after_each()

    def close(self) -> None:
        """From now on, whoever posts a job runs it."""
        self._epoll.close()
        self._closed, self._waker = True, None
        self._run_late_jobs()

    def _run_late_jobs(self) -> None:
        with self._late_jobs:
            while self._jobs:
                job, args = self._jobs.popleft()
                job(*args)
                self._after_each()
