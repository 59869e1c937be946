"""Host data to a writable tensor."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ._arrays import Array, from_array, from_bytes, repeats
from ._devices import Device, resolve_device
from ._dtypes import Dtype, resolve_dtype
from ._overflow import within_range

_DLPACK_CPU = 1
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}


def as_tensor(data: Any, dtype: Dtype | None = None, device: Device | None = None) -> torch.Tensor:
    """A writable tensor with the values of `data`. It shares memory only where that is safe.

    `data` is a tensor, an array, a number, nested lists of those, or a buffer. numpy data keeps
    its dtype, and Python floats get torch's default. Raw bytes are read as `dtype`, or as uint8.
    """
    dtype = None if dtype is None else resolve_dtype(dtype)
    device = None if device is None else resolve_device(device)
    if isinstance(data, torch.Tensor):
        dense = data.layout == torch.strided and not data.is_nested
        if dtype in _INTEGERS and data.dtype in _INTEGERS - {dtype} and dense and data.is_cpu:
            return from_array(data.numpy(), dtype, device)  # which refuses what does not fit
        frozen = data.is_inference() and not torch.is_inference_mode_enabled()
        copy = frozen or (dense and repeats(data.shape, data.stride()))
        return within_range(data, dtype).to(device, dtype, copy=copy)
    if hasattr(data, "__dlpack__") and not _numpy_can_read(data):
        return as_tensor(from_dlpack(data).clone(), dtype, device)  # its owner may be immutable
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ValueError("a tensor has no mask: pass data.filled(value)")
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()

    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return from_array(np.asarray(data), dtype, device)
    if (buffer := _buffer(data)) is not None:
        if buffer.format in ("B", "c") and dtype not in (None, torch.uint8):
            return from_bytes(buffer, dtype, device)
        return from_array(np.asarray(buffer), dtype, device)

    kinds = set(_leaf_types(data))
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        rows = [as_tensor(item, dtype, device) for item in data]
        if len(shapes := {tuple(row.shape) for row in rows}) > 1:
            raise ValueError(f"the list is ragged, with shapes {sorted(shapes)}: pad it first")
        return torch.stack(rows)
    if strays := [kind for kind in kinds if not issubclass(kind, numbers.Number | np.generic)]:
        raise TypeError(
            f"a tensor holds numbers, not {strays[0].__name__}; "
            "cast_floating and map_tensors take mixed containers"
        )
    array = np.array(data)
    if len(kinds) > 1 and any(kind.__module__.startswith("ml_dtypes") for kind in kinds):
        array = np.array(_plain(data))  # numpy's common type for such a mix can round, or not exist
    if array.dtype.kind in "fO" and kinds and all(issubclass(k, int | np.integer) for k in kinds):
        array = _exact_integers(data)
    elif dtype is None and kinds <= {bool, int, float, complex} and array.dtype.kind in "fc":
        dtype = torch.get_default_dtype()
        dtype = torch.promote_types(dtype, torch.complex64) if complex in kinds else dtype
    return from_array(array, dtype, device)


def _exact_integers(data: Any) -> Array:
    """numpy takes a mix of signed and unsigned 64-bit integers to float64, which drops digits."""
    boxed = np.array(data, dtype=object)
    values = [int(value) for value in boxed.flat]
    low, high = min(values, default=0), max(values, default=0)
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return np.array(values, dtype).reshape(boxed.shape)
    raise ValueError(f"no 64-bit integer type holds values from {low} to {high}")


def _plain(data: Any) -> Any:
    if isinstance(data, np.ndarray | np.generic):
        return data.tolist()
    return [_plain(item) for item in data] if isinstance(data, Sequence) else data


def _leaf_types(data: Any) -> Iterator[type]:
    if isinstance(data, np.ndarray):
        yield from _leaf_types(data.tolist()) if data.dtype == object else [data.dtype.type]
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        kinds = set(map(type, data))
        if any(issubclass(kind, Sequence | np.ndarray) for kind in kinds):
            for item in data:
                yield from _leaf_types(item)
        else:
            yield from kinds
    else:
        yield type(data)


def _buffer(data: Any) -> memoryview | None:
    try:
        return memoryview(data)
    except TypeError:
        return None


def _numpy_can_read(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return True
    return hasattr(data, "__array__") and data.__dlpack_device__()[0] == _DLPACK_CPU
