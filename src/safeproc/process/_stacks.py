"""Stacks of a process that has crashed, is stuck, or holds the GIL.

faulthandler writes them from a signal handler, which needs neither the GIL nor a working heap.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from collections.abc import Callable

from ._keeper import is_stopped
from ._system import memory_file

_ANSWER_SECONDS = 0.5


def _dump_signal() -> int:
    return signal.SIGRTMIN + 7  # leaves SIGUSR1 and SIGUSR2 to the user


def write_stacks_to(fd: int) -> None:
    """In the watched process: write the stacks to `fd` on a crash, and when asked."""
    faulthandler.enable(fd)
    faulthandler.register(_dump_signal(), fd)


class StackFile:
    """The watcher's side. Hand `fd` to the process, for `write_stacks_to`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memory_file("stacks") if fd is None else fd

    def ask(self, pid: int | None, send_signal: Callable[[int], None]) -> Callable[[], str]:
        """Ask for the stacks. The result waits for them, so that many can be asked at once."""
        if pid is None or not _has_dump_signal(pid, b"SigCgt:"):  # or it would kill the process
            return lambda: "(no stack: the process is still starting, or is gone)"
        if is_stopped(pid):
            return lambda: "(no stack: the process is stopped, by SIGSTOP or a debugger)"
        start, deadline = os.fstat(self.fd).st_size, time.monotonic() + _ANSWER_SECONDS
        send_signal(_dump_signal())

        def collect() -> str:
            text = previous = ""
            while (not text or text != previous) and time.monotonic() < deadline:
                time.sleep(0.02)
                # The signal is blocked while its handler runs, however long that is held up.
                writing = _has_dump_signal(pid, b"SigBlk:")
                previous, text = "" if writing else text, self._read(start)
            return self._read(start) or "(no stack: the process did not answer)"

        return collect

    def crash_report(self) -> str:
        _, heading, stacks = self._read(0).rpartition("Fatal Python error")
        return heading and heading + stacks.partition("\nExtension modules")[0].rstrip()

    def close(self) -> None:
        os.close(self.fd)

    def _read(self, start: int) -> str:
        size = os.fstat(self.fd).st_size
        return os.pread(self.fd, size - start, start).decode(errors="replace").strip()


def _has_dump_signal(pid: int, mask_name: bytes) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            mask = status.read().partition(mask_name)[2].split()[0]
    except OSError:
        return False
    return bool(int(mask, 16) >> (_dump_signal() - 1) & 1)
