"""Which CPUs a process runs on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from . import _proc


def cpu_share(index: int, count: int) -> list[int]:
    """One of `count` equal parts of this process's CPUs, which keep cores and sockets together."""
    cpus = sorted(os.sched_getaffinity(0), key=_place_of)
    size = max(len(cpus) // count, 1)
    start = index * size % len(cpus)
    return cpus[start : start + size]


def _place_of(cpu: int) -> tuple[int, ...]:
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    with contextlib.suppress(OSError):
        return *(int((topology / n).read_text()) for n in ("physical_package_id", "core_id")), cpu
    return 0, cpu, cpu


def pin_to(cpus: Collection[int]) -> None:
    """Pin every thread of this process. Later threads inherit the set."""
    before = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    # The kernel drops, in silence, the CPUs that this process may not have.
    if missing := sorted(set(cpus) - os.sched_getaffinity(0)):
        raise ValueError(f"this process cannot run on CPUs {missing}; it began with {before}")
    for entry in _proc.listing("self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity([entry, *_proc.pids_of(f"self/task/{entry}")][-1], cpus)
