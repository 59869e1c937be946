"""Casts in which a finite value stays finite. As an infinity, an attention mask gives NaN."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, cast

import torch

from ._devices import is_capturing

_WORTH_A_WAIT = 1 << 22  # elements; clamping takes 9 bytes of scratch memory for each


def within_range(source: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """`source`, or a copy whose finite values beyond `dtype`'s range are at the ends of that.

    That comes with a warning, except for the source's own ends, which masks use to mean "lowest".
    """
    if dtype is None or dtype == source.dtype or source.is_meta or not source.numel():
        return source
    if (limit := _limit(source.dtype, dtype)) is None:
        return source
    if source.is_nested or source.layout != torch.strided:
        whole = source.detach()
        values = (whole if source.is_nested else whole.to_sparse().coalesce()).values()
        if not _is_traced() and bool(_beyond(values, limit[1]).any()):
            _warn(f"values of a sparse or nested tensor overflow {dtype}, and become infinite")
        return source
    if source.is_complex():
        parts = torch.view_as_real(source.resolve_conj())
        kept = within_range(parts, dtype.to_real())
        return source if kept is parts else torch.view_as_complex(kept)
    if hasattr(source, "to_local"):
        return _shard_within_range(source, dtype)
    if type(source) is not torch.Tensor and _does_its_own_casts(type(source)):
        return source
    values = source if source.is_floating_point() and source.itemsize > 1 else source.double()
    own = torch.finfo(values.dtype).max
    # Looking makes the host wait for a device, and between like ranges it seldom shows anything.
    is_cheaper = limit[0] > own / 2 and values.numel() < _WORTH_A_WAIT
    if _is_traced() or (not source.is_cpu and (is_cheaper or is_capturing(source.device))):
        return _clamped(values, limit[0])
    low, high = values.detach().aminmax()
    try:
        if -limit[0] <= low.item() and high.item() <= limit[0]:
            return source
    except RuntimeError:  # vmap and make_fx have no values to show
        return _clamped(values, limit[0])
    beyond = values.detach()[_beyond(values, limit[1])]
    if not len(beyond):
        return source
    if len(unmeant := beyond[beyond.abs() != own]):
        _warn(f"{unmeant[0].item():g} overflows {dtype}, so such values become ±{limit[0]:g}")
    return _clamped(values, limit[0])


def _shard_within_range(source: Any, dtype: torch.dtype) -> torch.Tensor:
    """An op on the DTensor itself could be a collective, which only some ranks would start."""
    if (kept := within_range(local := source.to_local(), dtype)) is local:
        return cast(torch.Tensor, source)
    layout = {"shape": source.shape, "stride": source.stride()}
    whole = source.from_local(kept, source.device_mesh, source.placements, **layout)
    return cast(torch.Tensor, whole)


def _does_its_own_casts(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_traced() -> bool:
    jit: Any = torch.jit
    return bool(torch.compiler.is_compiling() or jit.is_tracing())


def _limit(source: torch.dtype, target: torch.dtype) -> tuple[float, float] | None:
    """The target's largest value, and the size from which rounding passes it. None if all fit."""
    if not (target.is_floating_point or target.is_complex):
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
    """At the user's line, which lies at another depth for each kind of cast."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("safeproc."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RuntimeWarning, stacklevel=level)
