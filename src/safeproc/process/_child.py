"""The owner's handle on a child, and the frame in which the child runs."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from .._private_cpython import run_exit_hooks
from ._descendants import end_descendants
from ._proc import birth_time
from ._system import reserve_standard_streams

_KILL_WAIT_SECONDS = 10.0


class Child:
    """A process under a keeper. Its descriptor is readable when `poll` has news."""

    def __init__(self, control: socket.socket, keeper: int | None) -> None:
        self._control = control
        self._keeper = keeper  # None if the template reaps it
        self._reports: list[int] = []
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._birth: int | None = None
        self._keeper_lost = False
        self.finished = False  # the keeper has ended

    @property
    def pid(self) -> int | None:
        return self._reports[0] if self._reports else None

    @property
    def exitcode(self) -> int | None:
        if len(self._reports) > 1:
            return self._reports[1]
        return -signal.SIGKILL if self.finished else None  # it dies with its keeper

    def fileno(self) -> int:
        return self._control.fileno()

    def poll(self) -> None:
        with self._lock:
            while not self.finished and os.getpid() == self._owner:
                try:
                    report = self._control.recv(32, socket.MSG_DONTWAIT)
                except ConnectionResetError:
                    continue  # an order went unread; the reports are still there
                except BlockingIOError:
                    return
                if report:
                    self._reports.append(int(report))
                if report and len(self._reports) == 1:
                    self._birth = birth_time(self._reports[0])
                if not report or len(self._reports) == 3:
                    self.finished = True
                    self._keeper_lost = 0 < len(self._reports) < 3
                    if self._keeper is not None:
                        with contextlib.suppress(ChildProcessError):  # the host reaps all
                            os.waitpid(self._keeper, 0)

    def wait(self, timeout: float | None, until: Callable[[], object] = bool) -> bool:
        """Wait until the child has finished or `until()` holds. False if time ran out."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self.poll()
        while not (self.finished or until()):
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            events = select.poll()
            events.register(self, select.POLLIN)
            events.poll(min(left, 0.5) * 1000)  # another thread may take the report
            self.poll()
        self._stand_in_for_keeper()
        return True

    def _stand_in_for_keeper(self) -> None:
        is_lost, self._keeper_lost = self._keeper_lost, False
        if is_lost and os.getpid() == self._owner:
            pid = self._reports[0]
            if birth_time(pid) in (None, self._birth):  # or the pid is another's by now
                end_descendants(pid, is_keeper=False, adopted=False)

    def signal(self, number: int) -> None:
        """The keeper sends it, so it cannot hit a process that has taken over the pid."""
        with contextlib.suppress(OSError):
            self._control.send(bytes([number]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Kill the child and its descendants, and wait until they are gone."""
        if os.getpid() == self._owner and not self.finished:
            self.signal(signal.SIGKILL)
            # A template that is still importing will find the socket closed, and start nothing.
            if self._keeper is not None or self.wait(0.1, until=lambda: self.pid):
                self.wait(_KILL_WAIT_SECONDS)
        self._stand_in_for_keeper()
        self.finished = True
        self._control.close()


def control_pair() -> tuple[socket.socket, socket.socket]:
    reserve_standard_streams()
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def run_and_exit(main: Callable[[], int | None]) -> NoReturn:
    """End as an interpreter would, and never return into the frames that the fork copied."""
    code = 1
    try:
        try:
            code = main() or 0
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                code = stop.code or 0
            else:
                print(stop.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        run_exit_hooks()
    finally:
        flush_output()
        os._exit(code & 0xFF)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + " (which is also how out-of-memory ends)" * (name == "SIGKILL")
