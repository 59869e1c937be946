"""Small facts and services of the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

from ..errors import SafeprocError


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise SafeprocError(f"{what} needs Linux, and this is {sys.platform}")


def memory_file(purpose: str) -> int:
    """A descriptor of unnamed memory, which the kernel frees with its last user."""
    # Through libc, since some Python builds leave out os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(f"safeproc-{purpose}".encode(), 1)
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


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU limit of this process's control groups, in cores."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, files = "", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with contextlib.suppress(OSError):  # in a container only the top is there
                    quota, period = " ".join((folder / f).read_text() for f in files).split()
                    if quota not in ("max", "-1"):
                        limits.append(int(quota) / int(period))
    return min(limits, default=None)


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, math.floor(min(cpus, cpu_quota(root) or cpus)))
