"""Carries out one rank's part of a plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...codec import _region_of as region_of, _view_of as view_of
from .._channel import Channel
from .._device import transfer
from .._device_job import Job
from .._packed import Packed, is_flat
from .._transport import EVERYONE, delivery_order
from ._offer import Box, Entry
from ._plan import Piece, Round, Route, device_hops

if TYPE_CHECKING:
    from ._session import Session

TensorsOf = Callable[[str], Sequence[torch.Tensor]]


class OwnPiece(NamedTuple):
    """A piece, by its place in one of this rank's tensors: elements `start` to `stop` of a box."""

    key: str
    box_index: int
    slices: tuple[slice, ...] | None  # None is all of that box
    start: int
    stop: int
    dtype: torch.dtype


class OwnRound(NamedTuple):
    routes: list[tuple[Route, list[OwnPiece]]]
    on_device: bool  # whether any rank has a transfer there


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def own_part(
    plan: list[Round], rank: int, size: int, entries: dict[str, Entry], for_function: bool
) -> list[OwnRound]:
    """Rounds that stay on devices become one, so that the host runs ahead of their transfers."""

    def own(piece: Piece) -> OwnPiece:
        boxes = entries[piece.key].boxes
        index = 0 if len(boxes) == 1 else [*map(piece.box.overlaps, boxes)].index(True)
        slices, first = _place(piece.box, boxes[index])
        start, stop = first + piece.start, first + piece.stop
        return OwnPiece(piece.key, index, slices, start, stop, dtype_named(piece.dtype))

    def in_order(routes: Round) -> list[Route]:
        ours = (each for each in routes if rank == each.sender or rank in each.receivers)
        return sorted(ours, key=lambda each: delivery_order(each.sender, each.receivers, size))

    rounds: list[OwnRound] = []
    for each in plan:
        routes = [(route, [*map(own, each[route])]) for route in in_order(each)]
        on_device = [route.on_device for route in each]
        if all(on_device) and not for_function and rounds and rounds[-1].on_device:
            rounds[-1].routes.extend(routes)
        else:
            rounds.append(OwnRound(routes, any(on_device)))
    return rounds


@functools.lru_cache(1024)
def _place(inner: Box, outer: Box) -> tuple[tuple[slice, ...] | None, int]:
    """Whole rows need no view of their own, since they are a range of the outer box's elements."""
    if inner.size[1:] == outer.size[1:]:
        rows_before = inner.offset[0] - outer.offset[0] if inner.size else 0
        return None, rows_before * math.prod(outer.size[1:])
    sides = zip(*inner, outer.offset, strict=True)
    return tuple(slice(at - base, at - base + n) for at, n, base in sides), 0


@torch.inference_mode()  # the only mode that may write to every tensor
def move(session: Session, own: OwnRound, tensors_of: TensorsOf) -> None:
    """One round. Its exchange also shows that no rank has given up before a device transfer."""
    channel, outgoing, into, on_device = session.channel, {}, {}, []
    for route, pieces in own.routes:
        if route.on_device:
            on_device.append((route, pieces))
        elif route.sender == channel.rank:
            outgoing[route.receivers] = [_buffer(piece, tensors_of) for piece in pieces]
        else:
            into[route.sender, route.receivers] = [_buffer(piece, tensors_of) for piece in pieces]
    session.exchange(outgoing, into)

    def move_on_device(job: Job) -> None:
        for route, pieces in on_device:
            _move_on_device(job, channel, route, [_packed(piece, tensors_of) for piece in pieces])

    if own.on_device:
        session.run_on_device(move_on_device)


def _packed(piece: OwnPiece, tensors_of: TensorsOf) -> Packed:
    tensor = tensors_of(piece.key)[piece.box_index]
    box = tensor if piece.slices is None else tensor[piece.slices]
    return Packed(box, piece.dtype, piece.start, piece.stop)


def _buffer(piece: OwnPiece, tensors_of: TensorsOf) -> Any:
    """The tensor's own bytes, where they are the ones that travel."""
    tensor = tensors_of(piece.key)[piece.box_index]
    if piece.slices is not None or not (tensor.is_cpu and is_flat(tensor, piece.dtype)):
        return _packed(piece, tensors_of)
    itemsize = piece.dtype.itemsize
    return view_of(region_of(tensor))[piece.start * itemsize : piece.stop * itemsize]


def _move_on_device(job: Job, channel: Channel, route: Route, parts: list[Packed]) -> None:
    me, device = channel.rank, job.device
    flats, staged = [], []
    for part in parts:
        if part.tensor.device == device and is_flat(part.tensor, part.dtype):
            flats.append(part.own_bytes())
        else:
            flats.append(torch.empty(len(part), dtype=torch.uint8, device=device))
            staged.append((part, flats[-1]))
    for part, flat in staged if me == route.sender else ():
        part.pack(flat.view(part.dtype))
    if len(route.receivers) == channel.size - 1:
        transfer(job, flats, route.sender, EVERYONE)
    else:
        for hop in device_hops(route, channel.hosts):
            if me in hop:
                transfer(job, flats, *hop)
    for part, flat in staged if me != route.sender else ():
        part.unpack(flat.view(part.dtype))
