"""Casts in which a finite value stays finite. As an infinity, an attention mask gives NaN."""

from __future__ import annotations

import functools
import warnings

import torch

from ._devices import is_capturing


def within_range(source: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """`source`, or a copy whose finite values beyond `dtype`'s range are at the ends of that.

    That comes with a warning, except for the source's own ends, which masks use to mean "lowest".
    """
    limit = None if dtype is None else _limit(source.dtype, dtype)
    if limit is None or source.is_meta or source.is_nested or not source.numel():
        return source
    if source.is_complex():
        parts = torch.view_as_real(source.resolve_conj())
        kept = within_range(parts, dtype and dtype.to_real())
        return source if kept is parts else torch.view_as_complex(kept)
    if source.layout != torch.strided:
        values = source.detach().to_sparse().coalesce().values()
        if bool(_beyond(values, limit[1]).any()):
            _warn(f"values of a sparse tensor overflow {dtype}, and become infinite")
        return source
    if type(source).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not hasattr(source, "to_local"):
            return source  # such a subclass does its own casts
        local = source.to_local()
        return source if within_range(local, dtype) is local else _clamped(source, limit[0])
    values = source if source.is_floating_point() and source.itemsize > 1 else source.double()
    own = torch.finfo(values.dtype).max
    # Looking makes the host wait for a device. Between like ranges, that would show nothing.
    if not source.is_cpu and (limit[0] > own / 2 or is_capturing(source.device)):
        return _clamped(values, limit[0])
    low, high = values.detach().aminmax()
    if -limit[0] <= low.item() and high.item() <= limit[0]:
        return source
    beyond = values.detach()[_beyond(values, limit[1])]
    if not len(beyond):
        return source
    if len(unmeant := beyond[beyond.abs() != own]):
        _warn(f"{unmeant[0].item():g} overflows {dtype}, so such values become ±{limit[0]:g}")
    return _clamped(values, limit[0])


@functools.cache
def _limit(source: torch.dtype, target: torch.dtype) -> tuple[float, float] | None:
    """The target's largest value, and the size from which rounding passes it. None if all fit."""
    if not (target.is_floating_point or target.is_complex) or source == target:
        return None
    try:
        room = torch.finfo(target)
        is_float = source.is_floating_point or source.is_complex
        largest = (torch.finfo(source) if is_float else torch.iinfo(source)).max
        return (room.max, room.max * (1 + room.eps / 4)) if largest > room.max else None
    except (TypeError, NotImplementedError):  # bool, and dtypes that torch cannot cast
        return None


def _beyond(values: torch.Tensor, threshold: float) -> torch.Tensor:
    return values.isfinite() & (values.abs() >= threshold)


def _clamped(values: torch.Tensor, largest: float) -> torch.Tensor:
    wide = values.float() if values.itemsize < 4 else values  # which can hold `largest` exactly
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest))


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=3)
