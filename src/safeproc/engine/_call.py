"""One call or stream, and what its ranks' replies add up to. There is no I/O here."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import msgspec

from ..errors import RemoteError, SafeprocError
from ._protocol import ALL_RANKS, DROPPED, FAILURE, OPEN, SECONDARY, VALUE, Reply

NEVER = float("inf")

# How many items a producer may be ahead of its reader, and after how many the reader says so.
_GENERATOR_WINDOW, _BATCHED_WINDOW, _BATCHED_CREDIT_STEP = 2, 256, 64


class Outcome(msgspec.Struct):
    """An item of a stream, or a call's end. Its receiver decodes it."""

    bodies: Sequence[Any] = ()  # one for each rank whose value travels
    error: BaseException | None = None
    cause: Any = None  # the body of the rank's own exception
    is_item: bool = False


class Call:
    # A caller sets these before it hands the call over.
    deadline = NEVER
    size = 0  # of the arguments, in bytes
    bodies: Any = None  # one for all ranks, or one for each; None until they have been copied
    leases: Any = None  # keep the bodies valid
    generation = 0  # set in `on_restart`, whose calls go ahead of all others
    receiver: Any = None
    device: Any = None  # where its results' tensors land

    # The rest is the supervisor's.
    id = 0
    done = False  # its last outcome has been delivered
    expired = False
    error: BaseException | None = None  # of a build
    asked_at = 0.0  # when it was sent, or last got credit
    delivered = 0  # items
    tentative: Outcome | None = None  # a failure that waits a moment for a better one

    def __init__(
        self, action: int, method: str, ranks: Sequence[int], reply: int, batched: bool
    ) -> None:
        self.action, self.method, self.ranks, self.reply = action, method, ranks, reply
        self.batched = batched
        self.ends: dict[int, Reply] = {}
        self.unread: set[int] = set()  # the ranks that may still read the arguments
        self.is_stream = action == OPEN
        self.window = self.credit = 0
        self.items: dict[int, collections.deque[Any]] = {}  # that wait for other ranks' items
        if self.is_stream:
            self.window = self.credit = _BATCHED_WINDOW if batched else _GENERATOR_WINDOW
            self.credit_step = _BATCHED_CREDIT_STEP if batched else 1
            # A generator reports each item on every rank, also where the item does not travel.
            senders = [reply] if batched and reply != ALL_RANKS else ranks
            self.items = {rank: collections.deque() for rank in senders}

    def owes(self, rank: int) -> bool:
        """Whether a reply is due. A stream that waits for its reader owes none."""
        if rank in self.ends or rank not in self.ranks:
            return False
        return (
            not self.is_stream
            or self.done
            or self.delivered + len(self.items.get(rank, ())) < self.credit
        )

    def late_ranks(self) -> list[int]:
        if self.is_stream and not self.batched:
            return [rank for rank in self.ranks if not self.items[rank] and rank not in self.ends]
        return [rank for rank in self.ranks if rank not in self.ends]

    def add_item(self, rank: int, body: Any) -> Outcome | None:
        """Gives the next item once every sender has sent its part of it."""
        self.items[rank].append(body)
        if not all(self.items.values()):
            return None
        self.delivered += 1
        bodies = [queue.popleft() for queue in self.items.values()]
        if self.reply != ALL_RANKS and len(bodies) > 1:
            bodies = [bodies[self.reply]]
        return Outcome(bodies, is_item=True)

    def judge(self, name: str) -> tuple[Outcome | None, bool]:
        """The outcome that the replies so far point to, and whether it is certain."""
        # A rank's end comes after its items, so it counts only once those have been delivered.
        ends = {rank: end for rank, end in self.ends.items() if not self.items.get(rank)}
        if self.batched and len(self.ends) == len(self.ranks):
            ends = self.ends
        complete = not self.late_ranks()
        for status in (FAILURE, SECONDARY):
            for rank, end in ends.items():
                if end.status == status:
                    error = RemoteError(f"rank {rank} failed in {self.method}: {end.text}", rank)
                    # In a batch, the other ranks' last items may still be on their way.
                    certain = complete or (status == FAILURE and not self.batched)
                    return Outcome(error=error, cause=end.body), certain
        if not complete:
            return None, False
        if any(end.status == DROPPED for end in ends.values()):
            return Outcome(error=SafeprocError("the engines are closed")), True
        if any(self.items.values()):
            ended = [rank for rank, queue in self.items.items() if not queue]
            text = f"{self.method} ended on ranks {ended}, but not on the others of {name}"
            if self.batched:
                text = f"ranks {ended} sent fewer items of {self.method} than the others of {name}"
                text += "; options(reply=) takes one rank's"
            return Outcome(error=RemoteError(text, ended[0])), True
        return self.values(), True

    def values(self) -> Outcome:
        if self.reply != ALL_RANKS:
            return Outcome([self.ends[self.reply].body])
        return Outcome([self.ends[rank].body for rank in self.ranks])

    def only_values_so_far(self, latest: Reply) -> bool:
        """The usual case, in which there is nothing to judge."""
        return latest.status == VALUE and self.tentative is None and not self.is_stream
