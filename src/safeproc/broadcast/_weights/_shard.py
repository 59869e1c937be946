"""Which box of a whole tensor a rank holds."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ._offer import Box


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the box at `offset` of a whole tensor of `shape`."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor):
            raise TypeError(f"a Shard holds a tensor, not a {type(self.tensor).__name__}")
        for field in ("shape", "offset"):
            given = getattr(self, field)
            try:
                object.__setattr__(self, field, tuple(map(operator.index, given)))
            except TypeError:
                raise TypeError(f"{field} needs an integer for each dimension: {given!r}") from None
        size = tuple(self.tensor.shape)
        sides = zip(self.offset, size, self.shape, strict=False)
        fits = 0 in size or all(0 <= start <= whole - n for start, n, whole in sides)
        if not (fits and len(size) == len(self.shape) == len(self.offset)):
            raise ValueError(f"a box of {size} at {self.offset} does not fit into {self.shape}")


def local_box(name: str, dtensor: Any, known: dict[Any, Box]) -> tuple[torch.Tensor, Box]:
    """`known` has the boxes of earlier tensors, since a model's layers repeat."""
    mesh, placements, local = dtensor.device_mesh, dtensor.placements, dtensor.to_local()
    if (box := known.get(key := (mesh, placements, dtensor.shape))) is None:
        if (place := mesh.get_coordinate()) is None:  # this rank is not in the mesh
            return local, Box((0,), (0,))
        try:
            box = known[key] = _box_of(tuple(dtensor.shape), placements, mesh.shape, place)
        except ValueError as error:
            raise ValueError(f"{name} has the placements {placements}: {error}") from None
    if box.size != local.shape and (box.elements or local.numel()):
        raise ValueError(f"{name} has a shard of {list(local.shape)}, and not {list(box.size)}")
    return local, box


def _box_of(
    shape: tuple[int, ...], placements: Any, mesh: Sequence[int], place: Sequence[int]
) -> Box:
    if any(each.is_partial() for each in placements):
        raise ValueError("a partial sum is no weight yet, so redistribute it first")
    cuts = [
        (each.dim, getattr(each, "split_factor", 1), count, index)
        for each, count, index in zip(placements, mesh, place, strict=True)
        if not each.is_replicate()
    ]
    offset, size = [0] * len(shape), list(shape)
    made: list[tuple[int, int]] = []
    # FSDP2 over tensor parallelism cuts last. Its split factor counts the cuts that come before.
    for dim, split_factor, count, index in sorted(cuts, key=operator.itemgetter(1)):
        if split_factor not in (1, math.prod(n for each, n in made if each == dim)):
            raise ValueError("its shard is not one box, so redistribute it first")
        made.append((dim, count))
        chunk = -(-size[dim] // count)
        start = min(index * chunk, size[dim])
        offset[dim], size[dim] = offset[dim] + start, min(chunk, size[dim] - start)
    return Box(tuple(offset), tuple(size))
