"""Small facts and services of the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import SafeprocError

# These threads are no hazard to a fork, which uses none of their locks.
TRIMMER_THREAD, STACKS_THREAD = "safeproc-pool", "safeproc-stacks"


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise SafeprocError(f"{what} needs Linux, and this is {sys.platform}")


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def reserve_standard_streams() -> None:
    """Put /dev/null on those that are closed, or a print would land in our next descriptor."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def memory_file(purpose: str) -> int:
    """A descriptor of unnamed memory, which the kernel frees with its last user."""
    reserve_standard_streams()
    # Through libc, since some Python builds leave out os.memfd_create.
    fd: int = libc().memfd_create(f"safeproc-{purpose}".encode(), 1)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(fd, 0o600)
    return fd


def set_title(title: str) -> None:
    """Name this process in `top` (15 bytes) and `ps` (as long as its command line was)."""
    text = " ".join(title.split()).encode(errors="replace")
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_bytes(text.split()[0])
        start, end = map(int, Path("/proc/self/stat").read_bytes().split()[-5:-3])
        if end > start:
            ctypes.memmove(start, text[: end - start - 1].ljust(end - start, b"\0"), end - start)


def _cgroup_limits(
    root: Path, controller: str, v2: list[str], v1: list[str]
) -> Iterator[list[int]]:
    """The numbers in a controller's files, for each group above this process that has a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount, files = (controller, v1) if controllers else ("", v2)
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with contextlib.suppress(OSError):  # in a container only the top is there
                    words = " ".join((folder / f).read_text() for f in files).split()
                    if words[0] not in ("max", "-1"):
                        yield [*map(int, words)]


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU limit of this process's control groups, in cores."""
    limits = _cgroup_limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota / period for quota, period in limits), default=None)


def usable_memory(root: Path = Path("/")) -> int:
    """The host's memory in bytes, or the tightest limit of this process's control groups."""
    limits = _cgroup_limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *(limit for (limit,) in limits)])


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, math.floor(min(cpus, cpu_quota(root) or cpus)))
