"""What a fork inherits from its owner, and the child of an older template has to be told."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
from typing import NamedTuple


class Settings(NamedTuple):
    umask: int | None  # None where the kernel does not show it
    limits: dict[int, tuple[int, int]]
    niceness: int

    @classmethod
    def current(cls) -> Settings:
        import resource

        # os.umask can read the mask only by changing it, which other threads would see.
        shown = re.search(rb"Umask:\s*(\d+)", pathlib.Path("/proc/self/status").read_bytes())
        kinds = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
        limits = {kind: resource.getrlimit(kind) for kind in kinds}
        return cls(int(shown[1], 8) if shown else None, limits, os.nice(0))

    def apply(self) -> None:
        import resource

        if self.umask is not None:
            os.umask(self.umask)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        for kind, limit in self.limits.items():
            with contextlib.suppress(OSError, ValueError):  # only root may raise a hard limit
                resource.setrlimit(kind, limit)
