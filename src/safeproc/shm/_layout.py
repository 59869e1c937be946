"""Frames in one block of memory: their number, their sizes, then each on a 64-byte boundary."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_RELEASE_GIL_FROM = 1 << 20


def packed_size(frames: Sequence[Any]) -> int:
    size = (8 * len(frames) + 71) & -64
    for frame in frames:
        size += (len(frame) + 63) & -64
    return size


def copy(target: memoryview, source: Any) -> None:
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


def pack_into(
    block: memoryview, frames: Sequence[Any], copy_large: Callable[[Any, Any], object] = copy
) -> None:
    count = len(frames)
    struct.pack_into(f"{count + 1}Q", block, 0, count, *map(len, frames))
    start = (8 * count + 71) & -64
    for frame in frames:
        end = start + len(frame)
        if end - start < _RELEASE_GIL_FROM:
            block[start:end] = frame
        else:
            copy_large(block[start:end], frame)
        start = (end + 63) & -64


def packed(frames: Sequence[Any]) -> memoryview:
    block = np.zeros(packed_size(frames), np.uint8).data
    pack_into(block, frames)
    return block


def unpack(block: memoryview) -> list[Any]:
    """Views of the frames. They keep `block` alive."""
    (count,) = struct.unpack_from("Q", block)
    start = (8 * count + 71) & -64
    frames = []
    for size in struct.unpack_from(f"{count}Q", block, 8):
        frames.append(block[start : start + size])
        start += (size + 63) & -64
    return frames


def unpack_copy(block: Any) -> list[Any]:
    if len(block) < _RELEASE_GIL_FROM:
        return unpack(memoryview(bytearray(block)))
    # One by one, since the allocator keeps memory of such sizes, and new memory is slow.
    return [np.frombuffer(frame, np.uint8).copy().data for frame in unpack(memoryview(block))]
