"""A frame whose bytes exist nowhere yet: a part of a tensor that is strided, cast or on a device.

It is packed straight into shared memory and unpacked straight out of it, which saves two copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _private_torch as private
from ..codec import _as_bits as as_bits, _flat_bytes as flat_bytes
from ..shm import allocate
from ..tensors import _within_range as within_range
from ._transport import Buffers


class Packed:
    """The elements from `start` to `stop` in row-major order, as `dtype`. It slices as bytes do."""

    __slots__ = ("_size", "dtype", "start", "stop", "tensor")

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype, start: int, stop: int) -> None:
        self.tensor, self.dtype, self.start, self.stop = tensor, dtype, start, stop
        self._size = (stop - start) * dtype.itemsize

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: slice) -> Any:
        """Transports cut at multiples of 64 bytes, and so never through an element."""
        first, last, _ = where.indices(self._size)
        if last - first in (0, self._size):
            return self if last > first else b""
        size, start = self.dtype.itemsize, self.start
        return Packed(self.tensor, self.dtype, start + first // size, start + last // size)

    def __setitem__(self, where: slice, data: Any) -> None:
        self[where].unpack(torch.frombuffer(data, dtype=self.dtype))

    def write_to(self, room: memoryview) -> None:
        self.pack(torch.frombuffer(room, dtype=self.dtype))

    def pack(self, elements: torch.Tensor) -> None:
        for part, packed in self._beside(elements):
            _copy(packed, part)

    def unpack(self, elements: torch.Tensor) -> None:
        for part, packed in self._beside(elements):
            _copy(part, packed)

    def own_bytes(self) -> torch.Tensor:
        """A view, for a tensor that `is_flat`."""
        size = self.dtype.itemsize
        return flat_bytes(self.tensor)[self.start * size : self.stop * size]

    def _beside(self, elements: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        if self.stop - self.start == self.tensor.numel():
            return [(self.tensor, elements.view_as(self.tensor))]
        parts = [*_views(self.tensor, self.start, self.stop)]
        runs = elements.split([part.numel() for part in parts]) if parts[1:] else [elements]
        return zip(parts, map(torch.Tensor.view_as, runs, parts), strict=True)


def is_flat(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether its memory has its elements in row-major order, as `dtype`."""
    return tensor.dtype == dtype and tensor.is_contiguous() and not _is_lazy(tensor)


def _is_lazy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg() or private.is_zero_tensor(tensor)


def room_for(buffers: Buffers) -> list[Any]:
    """The same list, with new memory in place of each `Packed`."""
    sizes = [len(each) for each in buffers if type(each) is Packed]
    rooms = iter(allocate(sizes) if sizes else ())
    return [next(rooms) if type(each) is Packed else each for each in buffers]


def as_bytes(buffers: Buffers) -> list[Any]:
    rooms = room_for(buffers)
    for buffer, room in zip(buffers, rooms, strict=True):
        if room is not buffer:
            buffer.write_to(room)
    return rooms


def fill(buffers: Buffers, frames: Buffers) -> None:
    for buffer, frame in zip(buffers, frames, strict=True):
        if frame is not buffer:
            buffer[:] = frame


def _views(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """The rest of one row, whole rows, and the start of another."""
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), stop // row
    if first > last:
        yield from _views(tensor[last], start % row, stop % row)
        return
    if start % row:
        yield from _views(tensor[first - 1], start % row, row)
    if first < last:
        yield tensor[first:last]
    if stop % row:
        yield from _views(tensor[last], 0, stop % row)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.dtype != source.dtype or _is_lazy(target) or _is_lazy(source):
        target.copy_(within_range(source, target.dtype))
    else:
        as_bits(target).copy_(as_bits(source))
