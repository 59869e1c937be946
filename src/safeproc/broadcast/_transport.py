"""What every transport provides, and the messages that all of them carry.

A collective is one or more exchanges. In each, every rank gives a tag that names its call, and
perhaps payloads. So no rank finishes a call that another has not joined, and all see it if two
ranks disagree. Ranks here are ranks in the group; `Members.names` has the ones that users see.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from ..errors import BroadcastError, DeadlineError, SafeprocError

EVERYONE = -1
FAILED = 0  # the tag of a rank that cannot do its part

INLINE_LIMIT = 32 << 10  # for a payload; a socket takes this much in one write
MESSAGE_LIMIT = INLINE_LIMIT + 4096
BATCH_SIZE = 8 << 20  # of a large payload; a relay passes one on while the next arrives

Buffers = Sequence[Any]  # flat, and of bytes
To = int | tuple[int, ...]  # a rank, EVERYONE, or several ranks that have room for the frames
Outgoing = Mapping[Any, Buffers]  # frames by their `To`
Into = Mapping[tuple[int, tuple[int, ...]], Buffers]  # that room, by sender and receivers
Incoming = dict[int, list[Any]]  # frames by their sender


class Payload(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """A small payload has its frames. A large one has their sizes, and the bytes follow."""

    origin: int
    to: To
    frames: list[bytearray]
    sizes: Sequence[int] = ()
    size: int = 0  # of them all, each padded to 64 bytes


# A header has a tag, the small payloads for everyone by their origins, and the other payloads. The
# first kind is most of the traffic, and is decoded straight into what the caller gets.
Header = tuple[int, dict[int, list[bytearray]], list[Payload]]
encode_message = msgspec.msgpack.Encoder().encode
# A number stands for a header of that size, whose bytes follow.
decode_message: Callable[[Any], Any] = msgspec.msgpack.Decoder(Header | int).decode


def header_of(tag: int, origin: int, outgoing: Outgoing) -> Header:
    common, payloads = {}, []
    for to in outgoing:
        frames: Any = outgoing[to]
        size = 0
        for frame in frames:  # with cold caches, a plain loop is faster than `sum` and `map`
            size += (len(frame) + 63) & -64
        if size > INLINE_LIMIT or type(to) is tuple:
            payloads.append(Payload(origin, to, [], [len(frame) for frame in frames], size))
        elif to == EVERYONE:
            common[origin] = frames
        else:
            payloads.append(Payload(origin, to, frames))
    return tag, common, payloads


def delivery_order(origin: int, to: To, size: int) -> tuple[int, int, To]:
    """All ranks take their payloads in this order, so none waits in a circle.

    Where half of the ranks send to the other half, it keeps each sender at another receiver.
    """
    return (origin + (to if isinstance(to, int) else to[0])) % max(size // 2, 1), origin, to


def split(buffers: Buffers, size: int) -> Iterator[list[memoryview]]:
    """The buffers in batches of `size` bytes. Each counts as padded, to keep copies aligned."""
    run: list[memoryview] = []
    room = size
    for buffer in buffers:
        rest = buffer if hasattr(buffer, "write_to") else memoryview(buffer)
        while len(rest) >= room:
            yield [*run, rest[:room]]
            rest, run, room = rest[room:], [], size
        if rest:
            run.append(rest)
            room -= (len(rest) + 63) & -64
            if not room:
                yield run
                run, room = [], size
    if run:
        yield run


def scatter(block: Any, pieces: Buffers) -> None:
    """Fill the pieces from the start of `block`."""
    start = 0
    for piece in pieces:
        piece[:] = block[start : (start := start + len(piece))]


class Transport(Protocol):
    def exchange(
        self, tag: int, outgoing: Outgoing, deadline: float | None, into: Into | None = None
    ) -> Incoming | None:
        """The others' frames for this rank, or None on all ranks if a tag differs or is FAILED.

        Received buffers are writable and the caller's to keep. Payloads for several ranks go
        `into` their room instead, and may be `Packed`. An exception leaves the ranks out of step.
        """

    def abort(self, error: SafeprocError) -> None:
        """Fail the other ranks' current or next exchange with `error`."""

    def close(self) -> None: ...


@dataclasses.dataclass
class Members:
    rank: int
    names: Sequence[int]
    group: Callable[[], Any]  # a weak reference: the group's end is what closes the transports
    timeout: Callable[[], float]  # the group's own, which can change

    def deadline(self, given: float | None, since: float) -> float:
        return since + self.timeout() if given is None else given

    def late(self, ranks: Iterable[int]) -> DeadlineError:
        names = sorted({self.names[rank] for rank in ranks})
        return DeadlineError(f"the call timed out waiting for ranks {names}", names)

    def gone(self, rank: int, how: object) -> BroadcastError:
        return BroadcastError(f"rank {self.names[rank]} is gone: {how}", self.names[rank])
