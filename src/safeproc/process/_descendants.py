"""Finds and ends what a child has started. Keepers import this without the package.

A keeper adopts its child's orphans, and so finds them all. Where it cannot (gVisor has no
subreapers, and a keeper may be killed), they are known by their session or by a variable.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from . import _proc

_MARK = "SAFEPROC_CHILD"
_TERM_GRACE_SECONDS, _GIVE_UP_SECONDS = 0.3, 5.0


def mark_descendants() -> None:
    """In the child. `os.environ` shows it only where copies of that must carry it too."""
    export = os.environ.__setitem__ if _proc.is_gvisor() else os.putenv
    export(_MARK, str(os.getpid()))


def end_descendants(child: int, is_keeper: bool, adopted: bool) -> None:
    """For a child that has just ended.

    SIGTERM comes first: it gives multiprocessing's resource tracker the moment that it needs to
    unlink its names.
    """
    started, asked = time.monotonic(), set[int]()
    while (waited := time.monotonic() - started) < _GIVE_UP_SECONDS:
        has_children = is_keeper and _reap()
        if adopted and not has_children:
            return
        found = _find(child, is_keeper, adopted)
        late = waited > _TERM_GRACE_SECONDS
        # Its process group reaches those that /proc does not show.
        for target in (found or {-child}) - (set() if late else asked):
            asked.add(target)
            with contextlib.suppress(OSError):
                os.kill(target, signal.SIGKILL if late else signal.SIGTERM)
        if not found and not has_children and (late or not _has_group(child)):
            return
        time.sleep(0.005)


def _reap() -> bool:
    """Whether a child is left."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _has_group(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True


def _find(child: int, is_keeper: bool, adopted: bool) -> set[int]:
    everyone = [*_proc.live_processes()]
    me = _proc.link("self") if is_keeper else None
    found = {each for each in everyone if each.parent == me}
    if not adopted and _proc.is_ours():
        found |= {each for each in everyone if _stems_from(child, each.pid)}
        size = 0
        while len(found) > size:
            size, parents = len(found), {each.entry for each in found}
            found |= {each for each in everyone if each.parent in parents}
    return {each.pid for each in found}


def _stems_from(child: int, pid: int) -> bool:
    with contextlib.suppress(OSError):
        if os.getsid(pid) == child:
            return True
    return f"{_MARK}={child}".encode() in _proc.read(f"{pid}/environ").split(b"\0")
