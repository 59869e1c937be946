"""The exceptions, chosen by what the caller should do next.

Every attribute has a default and lives in the instance's dict, so all of them survive pickling.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

__all__ = [
    "BroadcastError",
    "DeadlineError",
    "RemoteError",
    "SafeprocError",
    "UnsafeForkError",
    "WorkerDiedError",
]


class SafeprocError(Exception):
    """The base of every error that safeproc defines.

    `incomplete` is true where a weight update has failed after it began to write to this rank.
    """

    incomplete = False


class RemoteError(SafeprocError):
    """The user's code raised in a worker. The worker is still there.

    The text holds the remote traceback; `__cause__` is the original, where it can be rebuilt.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerDiedError(SafeprocError):
    """The process is gone. A negative `exitcode` is a signal; None means that it is unknown."""

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        pid: int | None = None,
        exitcode: int | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.pid = pid
        self.exitcode = exitcode


class DeadlineError(SafeprocError, TimeoutError):
    """Time ran out. `ranks` are the ones that were late."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class BroadcastError(SafeprocError):
    """Rank `rank` could not do its part of a collective, or is gone."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class UnsafeForkError(SafeprocError):
    """A fork was asked for that cannot work. `hazards` says why."""

    def __init__(self, message: str, hazards: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.hazards = list(hazards)
