"""Numbers to and from a cache's format. Nothing here reads a tensor's values on the host."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from . import _fp4
from ._as_tensor import as_tensor
from ._dtypes import is_quantised

Scale = float | torch.Tensor


def encode(values: torch.Tensor, form: torch.dtype, scale: Scale | None = None) -> torch.Tensor:
    """`values / scale`, clamped to what `form` holds and rounded to it. NaN stays NaN."""
    if is_quantised(values.dtype):
        values = decode(values)
    if scale is not None:
        values = divide(values, scale)
    if form == _fp4.FP4:
        return _fp4.pack(values).view(form)
    limits = torch.finfo(form)
    if scale is None and not is_quantised(form) and torch.finfo(values.dtype).max <= limits.max:
        return values.to(form)
    # Out of range, a bare cast gives NaN, infinity or the limit, by format and torch release.
    if limits.min > 0 or form.itemsize > 1:
        values = _widened(values)  # 16 bits hold the limits of the signed fp8 formats only
    clamp = values.clamp if scale is None else values.clamp_  # the quotient is ours to overwrite
    return clamp(limits.min, limits.max).to(form)


def decode(stored: torch.Tensor) -> torch.Tensor:
    """A float32 copy."""
    if stored.dtype == _fp4.FP4:
        return _fp4.unpack(stored)
    return stored.to(torch.float32, copy=True)


def divide(values: torch.Tensor, scale: Scale) -> torch.Tensor:
    return _widened(values) / spread(scale, values)


def spread(scale: Scale, values: torch.Tensor) -> Scale:
    """`scale` in a shape that broadcasts: a shorter last axis has one scale for each block."""
    if not isinstance(scale, torch.Tensor) or not scale.ndim or not values.ndim:
        return scale
    width, blocks = values.shape[-1], scale.shape[-1]
    if blocks in (1, width):
        return scale
    # Equal ranks, or a scale for each head could pass for a scale for each block.
    if scale.ndim != values.ndim or not blocks or width % blocks:
        raise ValueError(
            f"a scale of shape {tuple(scale.shape)} neither broadcasts to values of shape "
            f"{tuple(values.shape)} nor splits their last axis into blocks"
        )
    return scale[..., None].expand(*scale.shape, width // blocks).flatten(-2)


def checked_scale(scale: Any, device: torch.device) -> Scale:
    if isinstance(scale, numbers.Real):
        if not 0 < float(scale) < math.inf:
            raise ValueError(f"scale must be positive and finite, not {scale}")
        return float(scale)
    tensor = (scale if isinstance(scale, torch.Tensor) else as_tensor(scale)).detach()
    if tensor.itemsize == 1 and not tensor.is_floating_point():
        raise TypeError(
            f"a {tensor.dtype} scale could hold numbers or bytes: convert it with .float(), "
            "or name the format of its bytes with .view(torch.float8_e4m3fn)"
        )
    # Kernels take a 0-d CPU tensor as an argument, whereas copying it would wait for the device.
    return _widened(tensor if tensor.is_cpu and not tensor.ndim else tensor.to(device))


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float64 else values.float()
