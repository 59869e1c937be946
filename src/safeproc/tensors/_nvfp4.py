"""nvfp4: packed e2m1, and beside it a cache with one e4m3 scale for each block of values."""

from __future__ import annotations

import math
from typing import Any

import torch

from ._formats import Scale, divide, encode, spread
from ._fp4 import FP4, FP4_MAX, pack
from ._indexing import leaves_last_axis, put


def write(
    cache: torch.Tensor,
    form: torch.dtype,
    index: Any,
    values: torch.Tensor,
    scale: Scale | None,
    block_scales: torch.Tensor,
) -> None:
    """Choose each block's scale so that its largest value becomes 6, and store both."""
    check(cache, form, index, block_scales)
    values = values.float() if scale is None else divide(values, scale)
    largest = values.unflatten(-1, (block_scales.shape[-1], -1)).abs().amax(-1)
    scales = encode(largest, block_scales.dtype, FP4_MAX)
    # Divide by the scale as a reader will see it, after rounding. Where it is 0, store zeros.
    rounded = scales.float()
    packed = pack(values / spread(rounded.masked_fill_(rounded == 0, math.inf), values))
    put(cache, index, packed)
    put(block_scales, index, scales)


def check(cache: torch.Tensor, form: torch.dtype, index: Any, block_scales: torch.Tensor) -> None:
    if form != FP4:
        raise ValueError(f"block_scales belongs to an fp4 cache, and this one holds {form}")
    if getattr(block_scales, "dtype", None) != torch.float8_e4m3fn:
        raise TypeError(
            "block_scales must be a float8_e4m3fn tensor; pass a uint8 one as "
            ".view(torch.float8_e4m3fn), and scales of your own choice as scale="
        )
    blocks = block_scales.shape[-1] if block_scales.ndim else 0
    if not blocks or block_scales.shape[:-1] != cache.shape[:-1] or cache.shape[-1] % blocks:
        raise ValueError(
            f"block_scales of shape {tuple(block_scales.shape)} does not split a cache of shape "
            f"{tuple(cache.shape)} into blocks along the last axis"
        )
    if block_scales.device != cache.device:
        raise ValueError(f"block_scales is on {block_scales.device}, the cache on {cache.device}")
    if not leaves_last_axis(index, cache.ndim):
        raise ValueError("with block_scales, the index must select whole rows of the last axis")
