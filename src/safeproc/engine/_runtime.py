"""What a runtime, local or Ray, provides to the driver."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..shm import ArenaReader
from ._protocol import Body


@dataclasses.dataclass
class Death:
    rank: int
    pid: int | None
    exitcode: int | None
    account: str  # such as "was killed by SIGKILL"


class Watcher(Protocol):
    """The driver, as one generation of ranks sees it. Any thread may call these."""

    def connected(self, rank: int, read_fd: int, write_fd: int, arena: ArenaReader | None) -> None:
        """The descriptors stay the runtime's, and must last until `stop`."""

    def lost(self, rank: int) -> None:
        """The rank is dead, or will never answer."""

    def lost_when(self, rank: int, fd: int, has_ended: Callable[[], bool]) -> None:
        """Ask `has_ended` whenever `fd` is readable."""


class Ranks(Protocol):
    """One generation of ranks. Only `pids` and `is_stopped` are sure not to block."""

    @property
    def pids(self) -> list[int | None]: ...

    def watch(self, watcher: Watcher) -> None: ...

    def explain(self, rank: int) -> Death:
        """What became of a rank that is lost, or whose connection has ended."""

    def stacks(self, ranks: Sequence[int]) -> list[str]: ...

    def is_stopped(self, rank: int) -> bool: ...

    def stop(self, seconds_left: Callable[[], float] | None = None) -> None:
        """Let the ranks exit while there is time left, then end them and release everything."""


class Runtime(Protocol):
    needs_recipe: bool  # False if every rank inherits it

    def start(self) -> Ranks:
        """Begin a generation, without waiting for it."""

    def reduce_for_start(self, obj: Any) -> Any:
        """A pickle reducer for the parts of the recipe that each rank is given as it starts."""

    def store(self, frames: Sequence[Any]) -> tuple[Body, object]:
        """Copy a call's arguments. The body is valid while the second value is alive."""

    def close(self) -> None: ...
