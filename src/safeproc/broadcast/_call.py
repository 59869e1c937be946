"""One collective call: its arguments, its exchanges, and how it fails on all ranks together."""

from __future__ import annotations

import array
import operator
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..codec import _dump as dump, _Frames as Frames
from ..errors import BroadcastError
from ._channel import Channel, gather_plain
from ._device import DeviceTransport, transfer
from ._device_job import ONE_GPU_EACH, REPORT_SECONDS, Job, Report, supervise
from ._groups import device_identity
from ._transport import EVERYONE, FAILED, Incoming, Into, Outgoing, Transport
from ._wait import seconds_of

Prepare = Callable[[Channel, Transport, int, float | None, Any], Any]

# A tag is one of these plus 16 times the rank that the call names.
EXPLAIN, BROADCAST, ALL_GATHER, GATHER, SCATTER, INTO, CONNECT, SEND, WEIGHTS = range(2, 11)
_CALLS = {
    BROADCAST: "broadcast_object from rank {}",
    ALL_GATHER: "all_gather_object",
    GATHER: "gather_object to rank {}",
    SCATTER: "scatter_object from rank {}",
    INTO: "broadcast_into from rank {}",
    CONNECT: "auto_transport",
    WEIGHTS: "a weight update",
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
        root = channel.places.get(_integer(rank, word))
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


def run(
    channel: Channel, name: str, timeout: Any, tag: int, objects: Any, prepare: Prepare | None
) -> Incoming | None:
    """With the group to itself, encode `objects` for their receivers, in place, and exchange them.

    `prepare` goes first, and gives the objects, or None if it has done all that there is to do.
    A world of one exchanges nothing.
    """
    deadline = None if timeout is None else time.monotonic() + seconds_of(timeout)
    transport = channel.transports.get(name)
    if transport is None:
        given, name = name, str(name).strip().lower()
        if name not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {', '.join(_TRANSPORTS)}, not {given!r}")
        if channel.size == 1:
            return None
    if channel.failure is not None:
        channel.check_usable()
    try:
        if not channel.in_use.acquire(False):
            raise InStepError(BroadcastError("another thread is in a collective on this group"))
        try:
            if transport is None:
                transport = _open(channel, name, tag, deadline)
            if prepare and (objects := prepare(channel, transport, tag, deadline, objects)) is None:
                return None
            on_device = channel.device_type
            try:
                for to in objects:
                    objects[to] = (
                        encode_for_device(channel, objects[to])
                        if on_device
                        else dump(objects[to], None, True, False)
                    )
            except Exception as error:
                raise refuse(channel, transport, tag, deadline, error) from error
            incoming = transport.exchange(tag, objects, deadline, None)
            if incoming is None:
                raise explain(channel, transport, tag, deadline)
            if on_device:
                _send_on_device(channel, transport, tag, deadline, objects, incoming)
            return incoming
        finally:
            channel.in_use.release()
    except InStepError as carrier:
        raise carrier.unload() from carrier.__cause__
    except BaseException as error:
        channel.fail(error)
        raise


def _open(channel: Channel, name: str, tag: int, deadline: float | None) -> Transport:
    transport = channel.open(name, deadline)
    if transport is not None:
        return transport
    if "auto" not in channel.transports:
        raise explain(channel, channel.transports["group"], tag, deadline)
    raise InStepError(BroadcastError(f"the ranks cannot all share memory{channel.obstacle}"))


def exchange(
    channel: Channel,
    transport: Transport,
    tag: int,
    deadline: float | None,
    outgoing: Outgoing,
    into: Into | None = None,
) -> Incoming:
    incoming = transport.exchange(tag, outgoing, deadline, into)
    if incoming is None:
        raise explain(channel, transport, tag, deadline)
    return incoming


def refuse(
    channel: Channel, transport: Transport, tag: int, deadline: float | None, cause: Exception
) -> InStepError:
    """Take part in the exchange that the others wait in, and make them all raise."""
    transport.exchange(FAILED, {}, deadline)
    carrier = explain(channel, transport, tag, deadline, summary_of(cause))
    carrier.__cause__ = cause
    return carrier


def summary_of(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def explain(
    channel: Channel, transport: Transport, tag: int, deadline: float | None, cause: str = ""
) -> InStepError:
    """After an exchange that went wrong, the ranks tell each other what they were doing."""
    call = _CALLS[tag % 16].format(channel.names[tag // 16])
    reports = gather_plain(transport, EXPLAIN, channel.rank, (call, cause), deadline) or []
    named = list(zip(channel.names, reports, strict=True))
    for name, (their_call, their_cause) in named:
        if their_cause:
            text = f"rank {name} could not do its part in {their_call}: {their_cause}"
            return InStepError(BroadcastError(text, name))
    other = next((name for name, (their_call, _) in named if their_call != call), None)
    calls = "; ".join(f"rank {name} called {their_call}" for name, (their_call, _) in named)
    subject = "transport" if other is None else "call"
    return InStepError(BroadcastError(f"the ranks disagree on the {subject}: {calls}", other))


def encode_for_device(channel: Channel, obj: Any) -> Frames:
    """A last frame has the sizes of the tensors that go from device to device."""
    frames: Frames = dump(obj, channel.device_type, True)
    frames.on_device = [flat.to(channel.device()) for flat in frames.on_device]
    frames.append(array.array("Q", map(len, frames.on_device)).tobytes())
    return frames


def room_on_device(channel: Channel, sizes: Any) -> list[torch.Tensor]:
    counts = array.array("Q", bytes(sizes))
    return [torch.empty(count, dtype=torch.uint8, device=channel.device()) for count in counts]


def gather(
    channel: Channel, transport: Transport, tag: int, deadline: float | None, value: object
) -> list[Any]:
    values = gather_plain(transport, tag, channel.rank, value, deadline)
    if values is None:
        raise explain(channel, transport, tag, deadline)
    return values


def run_on_device(
    channel: Channel,
    transport: Transport,
    tag: int,
    deadline: float | None,
    action: Callable[[Job], object],
) -> None:
    """On every rank, also on one that has nothing to transfer."""
    if isinstance(transport, DeviceTransport):
        transport.run(action, deadline)
        return
    if channel.needs_own_gpus:
        gpus = gather(channel, transport, tag, deadline, device_identity(channel.device()))
        if shared := [n for n, gpu in zip(channel.names, gpus, strict=True) if gpus.count(gpu) > 1]:
            raise InStepError(BroadcastError(f"ranks {shared} share a GPU, but {ONE_GPU_EACH}"))
        channel.needs_own_gpus = False
    members, limit = channel.members, channel.members.deadline(deadline, time.monotonic())

    def compare(report: Report) -> dict[int, Report]:
        """An exchange, so it names a dead or frozen rank as any other does."""
        by = max(limit, time.monotonic() + 3 * REPORT_SECONDS)
        return dict(enumerate(gather(channel, transport, tag, by, report)))

    supervise(Job(members, channel.device(), action), members, range(channel.size), limit, compare)


def _send_on_device(
    channel: Channel,
    transport: Transport,
    tag: int,
    deadline: float | None,
    outgoing: dict[int, Frames],
    incoming: Incoming,
) -> None:
    """Replace the last frame from each sender, which has sizes, with the bytes themselves."""
    to_everyone = tag % 16 not in (GATHER, SCATTER)
    if to_everyone and not any(frames[-1] for frames in (*outgoing.values(), *incoming.values())):
        return  # an empty frame stands for no tensors as well
    try:
        for frames in incoming.values():
            frames[-1] = room_on_device(channel, frames[-1])
    except Exception as error:
        raise refuse(channel, transport, tag, deadline, error) from error
    # Calling a transfer off costs the group, so it starts only when every receiver has found room.
    is_sending = any(encoded.on_device for encoded in outgoing.values())
    if not any(gather(channel, transport, tag, deadline, is_sending)):
        return

    def send_and_receive(job: Job) -> None:
        me = channel.rank
        for sender in sorted({me, *incoming}):
            if sender == me:
                for to, encoded in outgoing.items():
                    transfer(job, encoded.on_device, me, to)
            else:
                transfer(job, incoming[sender][-1], sender, EVERYONE if to_everyone else me)

    run_on_device(channel, transport, tag, deadline, send_and_receive)
