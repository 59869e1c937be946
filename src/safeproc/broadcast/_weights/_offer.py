"""What a rank tells the others of its tensors. It is plain data."""

from __future__ import annotations

import math
from typing import NamedTuple

import msgspec

# The dtypes that may be cast to each other, and their sizes. All others travel as their own bytes.
CASTABLE = {"torch.float16": 2, "torch.bfloat16": 2, "torch.float32": 4, "torch.float64": 8}

SENDER, RECEIVER, FUNCTION = range(3)  # a function is a receiver that takes every tensor whole


class Box(NamedTuple):
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def elements(self) -> int:
        return math.prod(self.size)

    def overlaps(self, other: Box) -> bool:
        sides = zip(*self, *other, strict=True)
        return all(max(a, b) < min(a + m, b + n) for a, m, b, n in sides)


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str  # as users see it; the key that it is matched by has no wrapper's words
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    itemsize: int
    boxes: tuple[Box, ...]  # that this rank holds; none is empty
    on_device: bool  # on the kind of device that has its own backend in the group
    tie: str  # equal for the entries of one rank that share their memory


class Offer(msgspec.Struct, frozen=True, array_like=True):
    role: int
    entries: dict[str, Entry]  # by key
    bucket_bytes: int = 0  # a sender's
    is_batch: bool = False  # a sender's entries are one of several batches
    strict: bool = True  # a receiver's
    dtype: str | None = None  # for a function's floats
