"""What a cache needs to know about an index, without reading it on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .. import _private_torch as private


def put(cache: torch.Tensor, index: Any, values: torch.Tensor) -> None:
    """`cache[index] = values` bit for bit, with the cache seen in the values' width."""
    carrier = values.dtype if values.itemsize > 1 else torch.uint8  # torch cannot index every fp8
    if not (cache.is_cpu and values.is_cpu):
        values = values.to(cache.device)
        if isinstance(index, torch.Tensor) and not index.is_cpu:
            index = without_mask(index, cache, values)
    elif carrier is torch.uint8 and _scatters(index) and values.numel() > 1:
        # The CPU scatters fp8 many times faster than uint8, and leaves its bits alone. A lone
        # value can pass through a float on the way, and lose the bits of a NaN.
        carrier = torch.float8_e4m3fn
    if cache.dtype is not carrier:
        cache = cache.view(carrier)
    cache[index] = values if values.dtype is carrier else values.view(carrier)


def without_mask(index: torch.Tensor, cache: torch.Tensor, values: torch.Tensor) -> Any:
    """The positions that a mask selects, where the values tell how many those are.

    Left to itself, torch waits for the device to count them.
    """
    if index.dtype != torch.bool or not index.ndim or index.shape != cache.shape[: index.ndim]:
        return index
    if values.ndim != cache.ndim - index.ndim + 1 or len(values) == 1:
        return index  # the values are broadcast, so any count is right
    private.assert_on_device(
        index.sum() == len(values), "the mask must select one row for each value"
    )
    return torch.nonzero_static(index, size=len(values)).unbind(1)


def leaves_last_axis(index: Any, ndim: int) -> bool:
    """Whether `index` selects whole rows of the last axis, and keeps that axis last."""
    parts = index if isinstance(index, tuple) else (index,)
    if parts and parts[-1] is Ellipsis:
        parts = parts[:-1]
    if any(part is Ellipsis for part in parts) or sum(map(_axes, parts)) >= ndim:
        return bool(parts) and isinstance(parts[-1], slice) and parts[-1] == slice(None)
    return True


def _axes(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, torch.Tensor):
        return part.ndim if part.dtype == torch.bool else 1
    array = np.asarray(part)
    return array.ndim if array.dtype == bool else 1


def _scatters(index: Any) -> bool:
    if isinstance(index, tuple):
        return any(map(_scatters, index))
    return isinstance(index, torch.Tensor) and index.ndim > 0
