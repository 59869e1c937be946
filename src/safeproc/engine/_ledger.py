"""The calls in flight: which rank owes which reply, and how each call ends."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal

from ..codec._pickling import load
from ..errors import RemoteError
from ._interrupts import new_future
from ._protocol import FAILURE, VALUE, Reply

NEVER = float("inf")
END = object()  # the value of a rank whose stream is exhausted

_ECHO_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Health:
    """One rank's state. `seconds` is how long it has owed a reply without giving one."""

    rank: int
    pid: int | None
    state: Literal["idle", "busy", "stalled", "restarting", "dead", "closed"]
    seconds: float = 0.0


class Call:
    """One request to some ranks. Without a future, its caller reads the replies itself."""

    __slots__ = (
        "deadline",
        "done",
        "echo",
        "error",
        "future",
        "id",
        "label",
        "owner",
        "ranks",
        "single",
        "values",
    )

    def __init__(self, label: str, ranks: Sequence[int], single: bool, deadline: float) -> None:
        self.id = 0
        self.label, self.ranks, self.single, self.deadline = label, ranks, single, deadline
        self.values: dict[int, Any] = {}
        self.future: Future[Any] | None = None
        self.error: BaseException | None = None
        self.echo: Exception | None = None  # raised at the deadline, unless better news comes
        self.done = False
        self.owner: object = None  # keeps the engines open meanwhile

    def with_future(self) -> Future[Any]:
        self.future = new_future()
        return self.future

    def result(self) -> Any:
        if self.single:
            return self.values[self.ranks[0]]
        return [self.values[rank] for rank in self.ranks]

    def late_ranks(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.values]

    def finish(self, error: BaseException | None = None) -> None:
        self.error, self.done = error, True
        if self.future is not None:
            if error is None:
                self.future.set_result(self.result())
            else:
                self.future.set_exception(error)


class Ledger:
    """Whoever takes a call out of `pending` finishes it, so replies need no lock."""

    def __init__(self, world_size: int) -> None:
        self.pending: dict[int, Call] = {}
        # For each rank, the ids of its last request, its last reply, and its last missed deadline.
        self.sent, self.answered, self.overdue = ([0] * world_size for _ in range(3))
        self.since = [0.0] * world_size

    def note_sent(self, call: Call) -> None:
        now = time.monotonic()
        for rank in call.ranks:
            if self.answered[rank] >= self.sent[rank]:
                self.since[rank] = now
            self.sent[rank] = call.id

    def settle(self, reply: Reply, frames: Sequence[Any]) -> None:
        rank = reply.rank
        if reply.id > self.answered[rank]:
            self.answered[rank], self.since[rank] = reply.id, time.monotonic()
        call = self.pending.get(reply.id)
        if call is None:
            return  # it has failed or timed out
        if reply.status == FAILURE:
            error, is_echo = _remote_error(call, rank, *load(frames))
            if not is_echo or len(self.sent) == 1:
                self.finish(call, error)
            elif call.echo is None:
                call.echo = error
                call.deadline = min(call.deadline, time.monotonic() + _ECHO_SECONDS)
            return
        try:
            call.values[rank] = load(frames) if reply.status == VALUE else END
        except Exception as cause:
            text = f"rank {rank}'s result of {call.label} could not be decoded here: {cause!r}"
            error = RemoteError(text, rank)
            error.__cause__ = cause
            self.finish(call, error)
        if len(call.values) == len(call.ranks):
            self.finish(call)

    def finish(self, call: Call, error: BaseException | None = None) -> None:
        if self.claim(call):
            call.finish(error)

    def claim(self, call: Call) -> bool:
        return self.pending.pop(call.id, None) is not None

    def calls(self) -> list[Call]:
        return list(self.pending.copy().values())  # a dict is copied in one step

    def forget_ranks(self) -> None:
        self.answered[:], self.overdue[:] = self.sent, [0] * len(self.sent)

    def health(self, rank: int, pid: int | None, stopped: bool, stall_after: float) -> Health:
        if self.answered[rank] >= self.sent[rank]:
            return Health(rank, pid, "stalled" if stopped else "idle")
        seconds = time.monotonic() - self.since[rank]
        stalled = stopped or seconds > stall_after or self.overdue[rank] > self.answered[rank]
        return Health(rank, pid, "stalled" if stalled else "busy", seconds)


def _remote_error(
    call: Call, rank: int, summary: str, text: str, original: Any, is_echo: bool
) -> tuple[RemoteError, bool]:
    error = RemoteError(f"rank {rank} failed in {call.label}: {summary}\n\n{text}", rank)
    with contextlib.suppress(Exception):  # the text has it all
        error.__cause__ = load(original)
    return error, is_echo
