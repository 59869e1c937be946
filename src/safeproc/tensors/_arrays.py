"""numpy arrays and raw bytes to tensors, with one copy at most where torch can read the layout."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ._overflow import within_range

Array = np.ndarray[Any, Any]

_EXACT_WIDENINGS = np.uint8, np.int8, np.float32, np.complex64


def from_array(
    array: Array, dtype: torch.dtype | None, device: torch.device | None
) -> torch.Tensor:
    array, twin = _with_twin(array)
    if dtype is not None:
        _check_range(array, dtype)
    size = array.itemsize
    odd_strides = any(stride < 0 or stride % size for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    borrowed = repeats(array.shape, array.strides) or not array.flags.writeable
    # By way of a type that from_numpy knows, and flagged writable so that torch does not warn.
    # Borrowed memory is only read: the copy below is also the cast and the move.
    interface = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": _carrier(size).str,
        "data": (array.ctypes.data, False),
    }
    alias = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
    return within_range(torch.from_numpy(alias).view(twin), dtype).to(device, dtype, copy=borrowed)


def from_bytes(buffer: memoryview, dtype: Any, device: torch.device | None) -> torch.Tensor:
    if buffer.nbytes % dtype.itemsize:
        raise ValueError(f"{buffer.nbytes} bytes are not a whole number of {dtype} values")
    flat = buffer if buffer.c_contiguous else buffer.tobytes()
    return from_array(np.frombuffer(flat, _carrier(dtype.itemsize)), None, device).view(dtype)


def _carrier(size: int) -> np.dtype[Any]:
    return np.dtype("c16" if size == 16 else f"i{size}")


def _with_twin(array: Array) -> tuple[Array, torch.dtype]:
    """The array and torch's dtype of the same name. What torch cannot compute with is widened."""
    twin = vars(torch).get(array.dtype.name)
    if isinstance(twin, torch.dtype) and (
        twin.is_floating_point or twin.is_complex or array.dtype.kind in "biu"
    ):
        return array, twin
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        wide = next(wide for wide in _EXACT_WIDENINGS if np.can_cast(array.dtype, wide))
        return _with_twin(array.astype(wide))
    raise TypeError(f"torch has no dtype for {array.dtype} values")


def _check_range(array: Array, dtype: torch.dtype) -> None:
    """A cast between integers wraps round without a word."""
    if array.dtype.kind not in "iu" or dtype.is_floating_point or dtype.is_complex:
        return
    if dtype != torch.bool and array.size and str(dtype) != f"torch.{array.dtype.name}":
        limits, low, high = torch.iinfo(dtype), int(array.min()), int(array.max())
        if low < limits.min or high > limits.max:
            raise ValueError(f"values from {low} to {high} do not fit {dtype}")


def repeats(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is broadcast, so that one write would change many elements."""
    return any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
