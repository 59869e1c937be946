"""What this host lacks, and what that costs. Call it in a process that is about to end."""

from __future__ import annotations

import mmap
import os
import platform
import sys
from collections.abc import Iterator

from . import _proc
from ._helper import python_executable
from ._keeper import become_subreaper
from ._system import memory_file

_FEW_DESCRIPTORS, _FEW_THREADS = 1024, 256


def missing_features() -> list[dict[str, str]]:
    return [{"feature": feature, "cost": cost} for feature, cost in _missing()]


def _missing() -> Iterator[tuple[str, str]]:
    import resource

    unseen = "a stopped rank shows as busy"
    if not _proc.link("self"):
        yield "/proc", f"'auto' never forks, collectives go over gloo, and {unseen}"
    elif not _proc.is_ours():
        yield "a /proc of this pid namespace", unseen
    elif not _proc.stat(1):
        yield "other users' processes in /proc", "after a setuid, collectives go over gloo"
    if not become_subreaper():
        yield "subreapers", "an orphan that drops its session and its variables lives on"
    if not _can_punch_holes():
        yield "holes in shared memory", "a group keeps up to 12 MiB for each rank until it ends"
    if (python := python_executable()) != sys.executable:
        yield "a Python at sys.executable", f"templates and spawns start {python} instead"
    limits = (
        (resource.RLIMIT_NOFILE, _FEW_DESCRIPTORS, "open files", "ulimit -n"),
        (resource.RLIMIT_NPROC, _FEW_THREADS, "processes and threads", "ulimit -u"),
    )
    for kind, few, what, cure in limits:
        if 0 <= (limit := resource.getrlimit(kind)[0]) < few:
            yield f"room for more than {limit} {what}", f"a large launch raises; see {cure}"
    if platform.machine() != "x86_64":
        yield "an x86-64 processor", "safeproc's tests have not run on a real one of this kind"


def _can_punch_holes() -> bool:
    try:
        with open(memory_file("doctor"), "r+b") as file:
            os.ftruncate(file.fileno(), mmap.PAGESIZE)
            with mmap.mmap(file.fileno(), 0) as mapping:
                mapping.madvise(mmap.MADV_REMOVE)
    except OSError:
        return False
    return True
