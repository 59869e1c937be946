"""What /proc says about processes. It may be missing, hide some, or be another namespace's.

So a missing entry never means that a process has ended. Keepers import this without the package.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


class Process(NamedTuple):
    pid: int  # as this process's namespace numbers it
    entry: str  # its name in /proc
    parent: str  # that of its parent


def read(path: str) -> bytes:
    """The file at this path under /proc, or nothing."""
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def listing(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{path}") if name.isdigit()]
    except OSError:
        return []


def link(path: str) -> str:
    try:
        return os.readlink(f"/proc/{path}")
    except OSError:
        return ""


def stat(entry: int | str, thread: int | None = None) -> list[bytes]:
    """The fields of a thread's stat file from the state on, by default of the main thread's.

    That stands for the process's own file, which qemu makes up, with another birth time.
    """
    return read(f"{entry}/task/{thread or entry}/stat").rpartition(b")")[2].split()


def pids_of(entry: int | str) -> list[int]:
    """Its number in each namespace, from that of /proc inwards. gVisor does not list them."""
    line = read(f"{entry}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return [*map(int, line.split())]


def is_ours() -> bool:
    """Whether /proc numbers processes as this process's namespace does."""
    return link("self") == str(os.getpid()) and len(pids_of("self")) <= 1


def is_gvisor() -> bool:
    """Its earlier releases all give one made-up version, and the later ones their name."""
    return (release := os.uname().release) == "4.4.0" or release.endswith("-gvisor")


def _stat_of(pid: int) -> list[bytes]:
    return stat(pid) if is_ours() else []


def birth_time(pid: int) -> int | None:
    """With the pid, names a process for good. None if it has ended, or is not shown."""
    fields = _stat_of(pid)
    return int(fields[19]) if fields and fields[0] not in b"ZX" else None


def has_ended(pid: int, birth: int | None) -> bool:
    """Where /proc does not show the process, it has ended only once it has been reaped."""
    if fields := _stat_of(pid):
        return fields[0] in b"ZX" or birth not in (None, int(fields[19]))
    try:
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def is_stopped(pid: int) -> bool:
    fields = _stat_of(pid)
    return bool(fields) and fields[0] in b"Tt"


def cpu_seconds(pid: int) -> dict[int, float]:
    """Of each of its threads."""
    threads = listing(f"{pid}/task") if is_ours() else []
    ticks = {thread: sum(map(int, stat(pid, thread)[11:13])) for thread in threads}
    return {thread: count / os.sysconf("SC_CLK_TCK") for thread, count in ticks.items()}


def live_processes() -> Iterator[Process]:
    """A process of a neighbouring namespace may be among them, so go by `parent` there."""
    if not link("self"):
        return
    depth = max(len(pids_of("self")) - 1, 0)
    for entry in listing(""):
        fields, pids = stat(entry), pids_of(entry) if depth else [entry]
        if fields and fields[0] not in b"ZX" and len(pids) > depth:
            yield Process(pids[depth], str(entry), fields[1].decode())


def close_descriptors(keep: range | set[int]) -> None:
    """Without close_range, os.closerange takes minutes to reach a huge limit."""
    listed = listing("self/fd")
    end = max(listed) + 1 if listed else min(os.sysconf("SC_OPEN_MAX"), 1 << 20)
    start = 0
    for kept in sorted({*keep, max(end, *keep)}):
        if start < kept:  # with close_range, an empty range would stand for all
            os.closerange(start, kept)
        start = kept + 1
