"""Stacks of a process that has crashed, is stuck, or holds the GIL.

Reading the frames of threads that run can crash a process. So a thread of the process writes them
while it holds the GIL. Only where that thread cannot get the GIL, and so no other can either, does
a signal handler write them without it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ._child import flush_output
from ._proc import cpu_seconds, is_stopped
from ._system import STACKS_THREAD

_END, _FATAL_HEADING = "\f", "Fatal error"
_GIL_SECONDS, _BUSY_SECONDS, _SIGNAL_SECONDS = 0.3, 2.0, 0.5
_POLL_SECONDS, _SETTLE_SECONDS = 0.005, 0.05

_file = 2


def write_stacks_to(fd: int, requests: int) -> None:
    """In the watched process: write to `fd` on a crash, and for each write to the pipe."""

    def answer() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        with contextlib.suppress(OSError):  # the user's code has closed the descriptors
            os.write(fd, b"%d %x\n" % (threading.get_native_id(), threading.get_ident()))
            while os.read(requests, 4096):
                faulthandler.dump_traceback(fd)
                os.write(fd, _END.encode())

    global _file
    faulthandler.enable(_file := fd)
    faulthandler.register(signal.SIGURG, fd)  # which does nothing where it has no handler
    threading.Thread(target=answer, name=STACKS_THREAD, daemon=True).start()


def die_of(reason: str) -> NoReturn:
    """End at once, and leave the reason where the watcher looks for a crash."""
    flush_output()
    os.write(_file, f"\n{_FATAL_HEADING}: {reason}".encode(errors="replace"))
    os._exit(os.EX_SOFTWARE)


class StackFile:
    """The watcher's side of the file that `write_stacks_to` writes."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def ask(self, pid: int, requests: int) -> Callable[[], str]:
        """Ask for the stacks. The result waits for them, so that many can be asked at once."""
        writer = re.match(rb"(\d+) (\w+)\n", os.pread(self._fd, 64, 0))
        if writer is None:
            return lambda: "(no stack: the process is still starting, or is gone)"
        if is_stopped(pid):
            return lambda: "(no stack: the process is stopped, by SIGSTOP or a debugger)"
        start, asked, before = os.fstat(self._fd).st_size, time.monotonic(), cpu_seconds(pid)
        with contextlib.suppress(BlockingIOError):  # it has enough requests already
            os.write(requests, b".")

        def may_be_taking_turns() -> bool:
            """Threads that only wait for the GIL use a little time too."""
            used = [now - before.get(thread, 0) for thread, now in cpu_seconds(pid).items()]
            is_busy = sum(used) > (time.monotonic() - asked) / 4
            return is_busy and max(used) < sum(used) * 3 / 4

        def collect() -> str:
            text = self._await_end(start, asked + _GIL_SECONDS)
            if _END not in text and (not before or may_be_taking_turns()):
                text = self._await_end(start, asked + _BUSY_SECONDS)
                if not text and may_be_taking_turns():
                    return "(no stack: busy threads keep the GIL, and a look could crash them)"
            text = text or self._without_gil(start, int(writer[1]))
            own = rf"(?im)^.*thread 0x0*{writer[2].decode()} .*\n(  .*\n)*\n?"
            stacks = re.sub(own, "", text.partition(_END)[0]).strip()
            return stacks or "(no stack: the process did not answer)"

        return collect

    def crash_report(self) -> str:
        text = self._read(0)
        start = max(text.rfind("Fatal Python error"), text.rfind(_FATAL_HEADING))
        return text[start:].partition("\nExtension modules")[0].rstrip() if start >= 0 else ""

    def _await_end(self, start: int, deadline: float) -> str:
        while _END not in (text := self._read(start)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return text

    def _without_gil(self, start: int, thread: int) -> str:
        try:
            # Linux prefers the thread that is named, so no other's system call is cut short.
            os.kill(thread, signal.SIGURG)
        except OSError:
            return ""
        text, previous, deadline = "", "", time.monotonic() + _SIGNAL_SECONDS
        while (not text or text != previous) and time.monotonic() < deadline:
            time.sleep(_SETTLE_SECONDS)
            previous, text = text, self._read(start)
        return text

    def _read(self, start: int) -> str:
        size = os.fstat(self._fd).st_size
        return os.pread(self._fd, size - start, start).decode(errors="replace")
