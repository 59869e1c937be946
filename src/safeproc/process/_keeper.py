"""The keeper: a small process that sits between an owner and each child that it starts.

A child cannot be trusted to notice its owner's death (it may be stopped, or hold the GIL), and
nobody can find the children of a dead process. So its parent is a keeper, a subreaper that runs no
user code. It reports the child's end, passes signals on, and kills whatever is left.

On the control socket the keeper sends three numbers: the child's pid, its exit code, and 0 when
every descendant is gone. The owner sends signal numbers. This file also runs as a script, so it
imports the standard library alone.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OWNER_CHECK_SECONDS = 0.25
_SHRINK_AFTER_SECONDS = 1.0
_TERM_GRACE_SECONDS = 0.3


def _stat(pid: int | str) -> list[bytes] | None:
    """The fields of /proc/PID/stat from the state on."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split() or None
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def birth_time(pid: int) -> int | None:
    """With the pid, names a process for good. None once it has ended."""
    fields = _stat(pid)
    return None if fields is None or fields[0] in b"ZX" else int(fields[19])


def is_stopped(pid: int) -> bool:
    fields = _stat(pid)
    return fields is not None and fields[0] in b"Tt"


def fork_kept(control: int, owner: int, owner_birth: int | None) -> None:
    """Fork, and return in the child only. The calling process becomes the keeper.

    All signals must be blocked. The keeper leaves them so, and only SIGKILL can end it early.
    """
    import ctypes
    import random

    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
    keeper = os.getpid()
    stream = random.getstate()
    child = os.fork()
    if child == 0:
        random.setstate(stream)  # Python reseeds it from noise, and then runs do not repeat
        # Safe here, unlike in the owner: the thread that forked is the keeper's only one.
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != keeper:
            os._exit(1)
        os.close(control)
        return
    try:
        gc.disable()  # inherited garbage would close descriptors by their old numbers
        os.setsid()  # out of reach of a kill aimed at the owner's process group
        null = os.open(os.devnull, os.O_RDWR)
        for standard in {0, 1, 2} - {control}:
            os.dup2(null, standard)
        os.closerange(3, control)
        os.closerange(max(control + 1, 3), os.sysconf("SC_OPEN_MAX"))
        _report(control, child)
        _keep(control, child, owner, owner_birth or 0, shrink=os.path.isfile(__file__))
    finally:
        os._exit(0)


def _keep(control: int, child: int, owner: int, owner_birth: int, shrink: bool = False) -> None:
    wake, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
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
        if (control in ready and not order) or birth_time(owner) != owner_birth:
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
            break
        if order:
            os.kill(child, order[0])
        if shrink and time.monotonic() > shrink_at:
            # A fork pins a copy of its parent's memory. Swap that for a bare interpreter, late
            # enough to stay out of the child's start-up.
            shrink = False
            os.set_inheritable(control, True)
            numbers = map(str, (control, child, owner, owner_birth))
            with contextlib.suppress(OSError):
                os.execv(sys.executable, [sys.executable, "-S", __file__, *numbers])

    _report(control, os.waitstatus_to_exitcode(status))
    _end_orphans()
    _report(control, 0)


def _report(control: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the owner is gone
        os.write(control, b"%d" % number)


def _end_orphans() -> None:
    """End every descendant, a generation at a time.

    Only our own unreaped children get a signal, so a reused pid is never hit. SIGTERM comes first:
    it gives multiprocessing's resource tracker the moment that it needs to unlink its names.
    """
    me, asked = os.getpid(), set()
    kill_at = time.monotonic() + _TERM_GRACE_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            late = time.monotonic() > kill_at
            for name in filter(str.isdigit, os.listdir("/proc")):
                fields = _stat(name)
                if fields and int(fields[1]) == me and (late or name not in asked):
                    asked.add(name)
                    with contextlib.suppress(PermissionError):
                        os.kill(int(name), signal.SIGKILL if late else signal.SIGTERM)
            time.sleep(0.005)


if __name__ == "__main__":
    _control, _child, _owner, _birth = map(int, sys.argv[1:])
    _keep(_control, _child, _owner, _birth)
