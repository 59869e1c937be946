"""Reads and writes a KV cache, keeping bytes and numbers apart."""

from __future__ import annotations

from typing import Any

import torch

from . import _nvfp4
from ._as_tensor import as_tensor
from ._dtypes import Dtype, resolve_dtype
from ._formats import Scale, checked_scale, decode, encode, spread
from ._fp4 import FP4
from ._indexing import leaves_last_axis, put


def write_cache(
    cache: torch.Tensor,
    index: Any,
    values: Any,
    *,
    dtype: Dtype | None = None,
    scale: Scale | None = None,
    block_scales: torch.Tensor | None = None,
) -> None:
    """`cache[index] = values`, where `dtype` is the format that a uint8 cache holds.

    uint8 values, and values already in the format, are stored bit for bit. Other floating-point
    values are divided by `scale`, clamped and rounded. For fp4 their last axis is twice the
    cache's. `block_scales` is the scale cache of nvfp4, and is filled in at the same index.
    """
    form = _format(cache, dtype)
    if not isinstance(values, torch.Tensor):
        values = _as_values(values, cache)
    if cache.requires_grad:
        cache = cache.detach()
    given = values.dtype
    if given is torch.uint8 and form.itemsize == 1 and scale is None and block_scales is None:
        put(cache, index, values)
        return

    if given is torch.uint8 and form.itemsize > 1:
        raise TypeError(
            f"uint8 values for a {form} cache could be numbers or bytes: "
            "convert them with .float(), or name their format with .view(dtype)"
        )
    if given is not torch.uint8 and not given.is_floating_point:
        raise TypeError(
            f"{given} values for a {form} cache could be numbers or bytes: "
            "convert them with .float(), or pass bytes as uint8"
        )
    if given.itemsize == 1 and (scale is not None or block_scales is not None):
        raise ValueError(
            f"{given} values are already quantised, so a scale could apply twice: "
            "leave it out, or pass the numbers in a wider dtype"
        )
    values = values.detach().to(cache.device)
    scale = None if scale is None else checked_scale(scale, cache.device)
    if form == FP4 and given != FP4:
        values = _in_pairs(values, cache, index)
    if block_scales is not None:
        _nvfp4.write(cache, form, index, values, scale, block_scales)
        return
    if given != form or scale is not None:
        values = encode(values, form, scale)
    put(cache, index, values)


def read_cache(
    cache: torch.Tensor,
    index: Any,
    *,
    dtype: Dtype | None = None,
    scale: Scale | None = None,
    block_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """The numbers in `cache[index]` times their scales, as a new float32 tensor."""
    form = _format(cache, dtype)
    if block_scales is not None:
        _nvfp4.check(cache, form, index, block_scales)
    indexable = cache.detach().view(torch.uint8 if form.itemsize == 1 else form)
    values = decode(indexable[index].view(form))
    if block_scales is not None:
        values.mul_(spread(read_cache(block_scales, index), values))
    if scale is not None:
        values.mul_(spread(checked_scale(scale, cache.device), values))
    return values


def _format(cache: torch.Tensor, dtype: Dtype | None) -> torch.dtype:
    if not isinstance(cache, torch.Tensor):
        raise TypeError(f"the cache must be a tensor, not {type(cache).__name__}")
    stored = cache.dtype
    form = stored if dtype is None else resolve_dtype(dtype)
    if stored is torch.uint8:
        if not form.is_floating_point:
            raise ValueError(
                "a uint8 cache does not say what its bytes mean: "
                "pass their floating-point format, such as dtype=torch.float8_e4m3fn"
            )
    elif not stored.is_floating_point:
        raise TypeError(f"the cache must be floating point or uint8, not {stored}")
    elif form is not stored:
        raise ValueError(f"the cache holds {stored}, but dtype says {form}")
    return form


def _as_values(values: Any, cache: torch.Tensor) -> torch.Tensor:
    if type(values) in (int, float):  # made on the device: a copy from the host would wait for it
        wide = torch.float64 if cache.dtype == torch.float64 else torch.float32
        return torch.full((), values, dtype=wide, device=cache.device)
    return as_tensor(values)


def _in_pairs(values: torch.Tensor, cache: torch.Tensor, index: Any) -> torch.Tensor:
    """Broadcast along the last axis before packing. Afterwards, whole pairs would repeat."""
    width = values.shape[-1] if values.ndim else 1
    wanted = max(width, 2)
    if leaves_last_axis(index, cache.ndim):
        wanted = 2 * cache.shape[-1]
    if width not in (1, wanted):
        raise ValueError(
            f"fp4 packs two values in a byte, so a row of this cache takes {wanted}, not {width}"
        )
    return values.expand(*values.shape[:-1], wanted)
