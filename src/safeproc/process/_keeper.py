"""The keeper: a small process that sits between an owner and each child that it starts.

A child cannot be trusted to notice its owner's death (it may be stopped, or hold the GIL), and
nobody can find the children of a dead process. So its parent is a keeper, a subreaper that runs no
user code. It reports the child's end, passes signals on, and kills whatever is left.

On the control socket the keeper sends three numbers: the child's pid, its exit code, and 0 when
every descendant is gone. The owner sends signal numbers. A bare interpreter imports this module
without the package, so it needs only the standard library and the two modules below.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
import time

from . import _proc
from ._descendants import end_descendants, mark_descendants

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OWNER_CHECK_SECONDS = 0.25
_SHRINK_AFTER_SECONDS = 1.0
_UNKNOWN = -1

_RESUME = (
    "import sys; sys.modules['safeproc'] = package = type(sys)('safeproc'); "
    "package.__path__ = sys.argv[1:2]; from safeproc._keeper import _keep; "
    "sys.argv[2:] and _keep(*map(int, sys.argv[2:]))"
)


def _prctl(option: int, value: int) -> bool:
    import ctypes

    return bool(ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0) == 0)


def become_subreaper() -> bool:
    return _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork_kept(control: int, owner: int, owner_birth: int | None) -> int:
    """Fork, and return in the child only. The calling process becomes the keeper.

    All signals must be blocked, so that only SIGKILL can end the keeper early. The child gets a
    descriptor that is readable once its keeper has had a SIGTERM.
    """
    import random

    adopts = become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
    keeper = os.getpid()
    terminated = os.eventfd(0)
    stream = random.getstate()
    child = os.fork()
    if child == 0:
        random.setstate(stream)  # Python reseeds it from noise, and then runs do not repeat
        # Safe here, unlike in the owner: the thread that forked is the keeper's only one.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != keeper:
            os._exit(1)
        os.close(control)
        mark_descendants()
        return terminated
    try:
        gc.disable()  # inherited garbage would close descriptors by their old numbers
        _report(control, child)
        _leave_owners_group()
        _proc.close_descriptors(keep={control, terminated})
        while os.open(os.devnull, os.O_RDWR) < 2:
            pass
        birth = _UNKNOWN if owner_birth is None else owner_birth
        _keep(control, terminated, child, owner, birth, int(adopts), shrink=True)
    finally:
        os._exit(0)


def _leave_owners_group() -> None:
    """Out of reach of a kill aimed at that group.

    Leaving the session too keeps the child's end from orphaning the group, which can mean SIGHUP.
    But all of gVisor freezes if a process does that with a child in an orphaned group.
    """
    if _proc.is_gvisor():
        os.setpgid(0, 0)
    else:
        os.setsid()


def _keep(
    control: int,
    terminated: int,
    child: int,
    owner: int,
    birth: int,
    adopts: int,
    shrink: bool = False,
) -> None:
    wake, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    heeded = signal.SIGCHLD, signal.SIGTERM
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: os.eventfd_write(terminated, 1))
    signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
    events = select.poll()
    events.register(control, select.POLLIN)
    events.register(wake, select.POLLIN)
    shrink_at = time.monotonic() + _SHRINK_AFTER_SECONDS

    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            break
        if pid:
            continue  # an adopted orphan
        ready = dict(events.poll(_OWNER_CHECK_SECONDS * 1000))
        if wake in ready:
            os.read(wake, 4096)
        order = b""
        if control in ready:
            with contextlib.suppress(ConnectionResetError):
                order = os.read(control, 1)
        # The socket's end is not enough: the owner's other forks may hold it open.
        is_over = control in ready and not order
        if is_over or _proc.has_ended(owner, None if birth == _UNKNOWN else birth):
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
            break
        if order:
            os.kill(child, order[0])
        if shrink and time.monotonic() > shrink_at:
            shrink = False
            signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
            with contextlib.suppress(OSError):
                _shrink(control, terminated, child, owner, birth, adopts)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)

    _report(control, os.waitstatus_to_exitcode(status))
    end_descendants(child, is_keeper=True, adopted=bool(adopts))
    _report(control, 0)


def _shrink(control: int, terminated: int, *numbers: int) -> None:
    """A fork pins a copy of its parent's memory. Swap that for a bare interpreter.

    A keeper that failed to come back would take its child along, so a trial goes first.
    """
    python = _proc.link("self/exe") or sys.executable or ""
    if not os.path.basename(python).startswith("python"):
        return
    command = [python, "-S", "-c", _RESUME, os.path.dirname(__file__)]
    os.chdir("/")  # or a file in the user's directory could stand in for a module
    for fd in (0, 1, 2):
        os.set_inheritable(fd, True)
    if os.waitpid(os.posix_spawn(python, command, os.environ), 0)[1] == 0:
        for fd in (control, terminated):
            os.set_inheritable(fd, True)
        os.execv(python, [*command, *map(str, (control, terminated, *numbers))])


def _report(control: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the owner is gone
        os.write(control, b"%d" % number)
