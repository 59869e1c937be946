"""One collective call: its arguments, its rounds, and how it fails on all ranks together."""

from __future__ import annotations

import array
import datetime
import functools
import math
import numbers
import operator
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ..codec._memory import Frames
from ..codec._pickling import dump
from ..errors import BroadcastError
from ._channel import Channel, gather_plain
from ._device import transfer
from ._wire import EVERYONE, TROUBLE, Parcel, Parcels, Wire

T = TypeVar("T")

# A tag is one of these plus 16 times the rank that the call names.
EXPLAIN, BROADCAST, ALL_GATHER, GATHER, SCATTER, INTO, CONNECT = range(2, 9)
_CALLS = {
    BROADCAST: "broadcast_object from rank {}",
    ALL_GATHER: "all_gather_object",
    GATHER: "gather_object to rank {}",
    SCATTER: "scatter_object from rank {}",
    INTO: "broadcast_into from rank {}",
    CONNECT: "auto_transport",
}
_TRANSPORTS = ("auto", "shm", "group")


class InStepError(Exception):
    """Carries an error that every rank raises at the same point, so the group stays usable."""

    def unload(self) -> Any:
        """Lets go of the error, or the two would form a cycle that keeps the payload alive."""
        (error,), self.args = self.args, ()
        return error


def root_of(channel: Channel, rank: Any, group_rank: Any, word: str) -> int:
    """The group rank for `src` or `dst`, which is a global rank, as in torch."""
    if group_rank is None:
        root = channel.places.get(rank if type(rank) is int else _integer(rank, word))
        if root is None:
            raise ValueError(f"{word}={rank} is not in the group, whose ranks are {channel.names}")
        return root
    if rank:
        raise ValueError(f"give {word} or group_{word}, not both")
    root = _integer(group_rank, f"group_{word}")
    if not 0 <= root < channel.size:
        raise ValueError(f"group_{word}={root} is outside a group of {channel.size}")
    return root


def _integer(value: Any, word: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{word} must be an integer, not {value!r}") from None


def seconds_of(timeout: Any) -> float:
    """Zero or less means that the time is up. Capped, since waits overflow on infinity."""
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"a timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout):
        raise ValueError("a timeout must be a number of seconds, not NaN")
    return min(float(timeout), 1e8)


def run(
    channel: Channel,
    transport: str,
    timeout: Any,
    rounds: Callable[[Channel, Wire, int, float | None, Any], T],
    tag: int,
    argument: Any,
) -> T | None:
    """Run `rounds` with the group to itself. None in a world of one, which has no rounds."""
    deadline = None if timeout is None else time.monotonic() + seconds_of(timeout)
    wire = channel.wires.get(transport)
    if wire is None:
        given, transport = transport, str(transport).strip().lower()
        if transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {', '.join(_TRANSPORTS)}, not {given!r}")
        if channel.size == 1:
            return None
    if channel.failure is not None:
        raise BroadcastError(
            f"this group is out of use, so make a new one; earlier, {channel.failure}",
            getattr(channel.failure, "rank", None),
        )
    try:
        if not channel.in_use.acquire(False):
            raise InStepError(BroadcastError("another thread is in a collective on this group"))
        try:
            return rounds(
                channel, wire or _open(channel, transport, tag, deadline), tag, deadline, argument
            )
        finally:
            channel.in_use.release()
    except InStepError as carrier:
        raise carrier.unload() from carrier.__cause__
    except BaseException as error:
        channel.fail(error)
        raise


def _open(channel: Channel, transport: str, tag: int, deadline: float | None) -> Wire:
    wire = channel.open(transport, deadline)
    if wire is not None:
        return wire
    if "auto" not in channel.wires:
        raise explain(channel, channel.wires["group"], tag, deadline)
    raise InStepError(BroadcastError(f"the ranks cannot all share memory{channel.obstacle}"))


def exchange(
    channel: Channel,
    wire: Wire,
    tag: int,
    deadline: float | None,
    parcel: Parcel | None,
    to: int = EVERYONE,
    into: Parcel | None = None,
) -> Parcels:
    parcels = wire.exchange(tag, parcel, to, deadline, into)
    if parcels is None:
        raise explain(channel, wire, tag, deadline)
    return parcels


def refuse(
    channel: Channel, wire: Wire, tag: int, deadline: float | None, cause: Exception
) -> InStepError:
    """Take part in the round that the others wait in, and make them all raise."""
    wire.exchange(TROUBLE, None, EVERYONE, deadline)
    text = "".join(traceback.format_exception_only(cause)).strip()
    carrier = explain(channel, wire, tag, deadline, text)
    carrier.__cause__ = cause
    return carrier


def explain(
    channel: Channel, wire: Wire, tag: int, deadline: float | None, cause: str = ""
) -> InStepError:
    """After a round that went wrong, the ranks tell each other what they were doing."""
    call = _CALLS[tag % 16].format(channel.names[tag // 16])
    reports = gather_plain(wire, EXPLAIN, channel.rank, (call, cause), deadline) or []
    named = list(zip(channel.names, reports, strict=True))
    for name, (their_call, their_cause) in named:
        if their_cause:
            text = f"rank {name} could not do its part in {their_call}: {their_cause}"
            return InStepError(BroadcastError(text, name))
    other = next((name for name, (their_call, _) in named if their_call != call), None)
    calls = "; ".join(f"rank {name} called {their_call}" for name, (their_call, _) in named)
    subject = "transport" if other is None else "call"
    return InStepError(BroadcastError(f"the ranks disagree on the {subject}: {calls}", other))


def encode(channel: Channel, wire: Wire, tag: int, deadline: float | None, obj: Any) -> Frames:
    try:
        frames: Frames = dump(obj, channel.device_type)
        if channel.device_type is not None:
            device = channel.device()
            frames.on_device = [flat.to(device) for flat in frames.on_device]
            frames.append(array.array("Q", map(len, frames.on_device)).tobytes())
    except Exception as error:
        raise refuse(channel, wire, tag, deadline, error) from error
    return frames


def deliver(
    channel: Channel, wire: Wire, tag: int, deadline: float | None, frames: Frames | None, to: int
) -> Parcels:
    """One round of encoded objects. With a device backend, a last frame holds the device bytes."""
    parcels = wire.exchange(tag, frames, to, deadline)
    if parcels is None:
        raise explain(channel, wire, tag, deadline)
    if channel.device_type is not None:
        _deliver_on_device(
            channel, wire, tag, deadline, frames.on_device if frames else (), to, parcels
        )
    return parcels


def _deliver_on_device(
    channel: Channel,
    wire: Wire,
    tag: int,
    deadline: float | None,
    outgoing: Sequence[torch.Tensor],
    to: int,
    parcels: Parcels,
) -> None:
    """Replace the last frame of each parcel, which has sizes, with the bytes themselves."""
    if to == EVERYONE and not outgoing and not any(frames[-1] for frames in parcels.values()):
        return  # an empty frame stands for no tensors as well
    try:
        empty = functools.partial(torch.empty, dtype=torch.uint8, device=channel.device())
        for frames in parcels.values():
            frames[-1] = [empty(size) for size in array.array("Q", bytes(frames[-1]))]
    except Exception as error:
        raise refuse(channel, wire, tag, deadline, error) from error
    # A transfer cannot be called off, so it starts only when every receiver has found room.
    exchange(channel, wire, tag, deadline, None)
    for sender in range(channel.size):
        flats = parcels[sender][-1] if sender in parcels else ()
        transfer(channel.members.group(), outgoing if sender == channel.rank else flats, sender, to)
