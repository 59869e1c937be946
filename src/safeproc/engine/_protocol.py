"""What an owner and its ranks say to each other, and what a runtime must provide."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec

from ..errors import WorkerDiedError
from ..shm import Segment

# What a request asks. Every request gets one reply, and a rank answers in order.
BUILD, CALL, OPEN, NEXT, DROP, PING, CLOSE, RUN = range(8)
# What a reply holds.
VALUE, FAILURE, EXHAUSTED = range(3)


class Request(msgspec.Struct, array_like=True):
    id: int
    action: int
    subject: str | int  # a method's name, or the id of the request that opened a stream
    direct: bool  # the caller's own thread reads the reply
    body: bytes | list[bytearray] | Segment = b""


class Reply(msgspec.Struct, array_like=True):
    id: int
    rank: int
    status: int
    body: bytes | list[bytearray] | Segment = b""


Answer = tuple[Reply, Sequence[Any]]  # with its frames
Patience = Callable[[], float] | None  # gives the seconds left, which a later close may cut short


@dataclasses.dataclass
class Death:
    rank: int
    pid: int | None
    exitcode: int | None
    account: str

    def error(self) -> WorkerDiedError:
        text = f"rank {self.rank} (pid {self.pid}) {self.account}"
        return WorkerDiedError(text, self.rank, self.pid, self.exitcode)


@dataclasses.dataclass
class Plan:
    """The checked arguments of `launch`."""

    name: str
    world_size: int
    seed: int | None
    devices: list[Any]
    threads: int | None
    start_timeout: float
    max_restarts: int


class Crew(Protocol):
    """One generation of ranks, in some runtime. Making one does not wait for them."""

    @property
    def pids(self) -> list[int | None]: ...

    def send(self, ranks: Sequence[int], request: Request, frames: Sequence[Any]) -> None:
        """Never blocks on a rank. The frames may change afterwards. One thread at a time."""

    def receive_direct(self, wait: bool = True) -> Answer | None:
        """A reply to a direct request, or None after a moment. One thread at a time."""

    def poll(self, timeout: float) -> Iterable[Answer | Death]:
        """The other replies, and deaths. For the supervisor's thread."""

    def wake(self) -> None:
        """Make `poll` return."""

    def stacks(self, ranks: Sequence[int]) -> list[str]: ...

    def is_stopped(self, rank: int) -> bool: ...

    def close(self, patience: Patience = None) -> None:
        """Let the ranks leave while `patience` lasts, then end them and release everything."""
