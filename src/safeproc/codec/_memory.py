"""The bytes of a dense tensor or an array, for every dtype and any strides."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# torch has no copy kernel for some dtypes, so bytes are moved as another dtype of the same width.
_STAND_INS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Span(ctypes.c_ubyte * (sys.maxsize // 2)):  # type: ignore[misc]
    owner: object


# A slice of this costs a tenth of Tensor.numpy(), which also refuses many dtypes and leaves the
# source unable to resize. A slice keeps nothing alive: see `Frames.owners`.
ADDRESS_SPACE = memoryview(_Span.from_address(0)).cast("B")


class Frames(list[Any]):
    """An encoded object: its description, then one flat buffer for each tensor or array."""

    owners: Sequence[object] = ()  # keeps the buffers' memory alive
    on_device: Sequence[torch.Tensor] = ()  # bytes that go from device to device


def host_view(dense: torch.Tensor) -> memoryview:
    start = dense.data_ptr()
    return ADDRESS_SPACE[start : start + dense.nbytes]


def unguarded(buffer: Any) -> memoryview:
    """The same memory, marked writable for those who insist, though they only read it."""
    if not memoryview(buffer).readonly:
        return memoryview(buffer)
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    return ADDRESS_SPACE[start : start + len(buffer)]


def owning_view(view: memoryview, owner: object) -> memoryview:
    span = _Span.from_address(np.frombuffer(view, np.uint8).ctypes.data)
    span.owner = owner
    return memoryview(span).cast("B")[: len(view)]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be copied whatever its dtype, and never changes a bit."""
    return tensor.view(_STAND_INS[tensor.element_size()])


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order as uint8, on the same device. A view where that can be."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor._is_zerotensor():
        tensor = tensor.clone()
    # Not reshape: it keeps the stride of a lone element, and then the view fails.
    return as_bits(tensor).contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def array_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
