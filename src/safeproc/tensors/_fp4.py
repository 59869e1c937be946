"""Packed e2m1, for which torch has a dtype and no casts.

A byte holds two neighbours of the last axis, the first in its low half. Codes 0 to 7 stand for
0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. That is three straight lines, so arithmetic
does the work of a look-up table, which would have to be copied to the device.
"""

from __future__ import annotations

import torch

FP4 = torch.float4_e2m1fn_x2
FP4_MAX = 6.0


def pack(numbers: torch.Tensor) -> torch.Tensor:
    """The bytes for `numbers`: nearest, ties to even, clamped. e2m1 has no NaN, so that gives 0."""
    if numbers.shape[-1] % 2:
        raise ValueError(
            f"fp4 packs pairs, so the last axis cannot have {numbers.shape[-1]} values"
        )
    size = numbers.abs().clamp_(max=FP4_MAX).nan_to_num_(0.0)
    # Round before adding: the sum could itself round onto a tie.
    codes = torch.minimum((size * 2).round_(), size.round().add_(2))
    codes = torch.minimum(codes, size.mul_(0.5).round_().add_(4)).to(torch.uint8)
    codes.add_(numbers.signbit(), alpha=8)
    return codes[..., 0::2].add(codes[..., 1::2], alpha=16)


def split(packed: torch.Tensor) -> torch.Tensor:
    """One code a byte, so the last axis doubles."""
    packed = torch.atleast_1d(packed.view(torch.uint8))
    codes: torch.Tensor = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    return codes


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """The float32 values."""
    codes = split(packed)
    step = (codes & 7).float()
    size = torch.maximum(step * 0.5, torch.maximum(step - 2, step * 2 - 8))
    return torch.where(codes >= 8, -size, size)
