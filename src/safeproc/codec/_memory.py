"""The bytes of a dense tensor or an array, for every dtype and any strides."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _private_torch as private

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
    """An encoded object: its description, then one flat buffer for each tensor or array.

    The buffers are borrowed. They must be sent or copied before the user's code runs again, since
    it could resize a storage, which frees the old memory.
    """

    __slots__ = ("on_device", "owners")

    owners: Sequence[object]  # keeps the buffers' memory alive
    on_device: Sequence[torch.Tensor]  # bytes that go from device to device


# A storage, and the offset and size of some of its bytes. A tensor would not do: it can be given
# another storage.
Region = tuple[torch.UntypedStorage, int, int]


def region_of(dense: torch.Tensor) -> Region:
    return dense.untyped_storage(), int(dense.storage_offset()) * dense.itemsize, dense.nbytes


def view_of(region: Region) -> memoryview:
    storage, offset, size = region
    if size and offset + size > storage.nbytes():
        raise _too_small(storage, offset + size)
    start = storage.data_ptr() + offset
    return ADDRESS_SPACE[start : start + size]


def check_storage(strided: torch.Tensor) -> None:
    """torch's own copies read past the end of a storage that was shrunk or freed."""
    if (last := strided.numel() - 1) < 0 or private.is_zero_tensor(strided):
        return
    if not strided.is_contiguous():
        last = sum((n - 1) * step for n, step in zip(strided.shape, strided.stride(), strict=True))
    needed = (int(strided.storage_offset()) + last + 1) * strided.itemsize
    storage = strided.untyped_storage()
    # A device that is written in Python keeps its bytes elsewhere.
    if (needed > storage.nbytes() or not storage.data_ptr()) and storage.device.type != "meta":
        raise _too_small(storage, needed)


def _too_small(storage: torch.UntypedStorage, needed: int) -> ValueError:
    size = storage.nbytes() if storage.data_ptr() else 0
    return ValueError(f"a tensor needs {needed} bytes, but its storage was resized to {size}")


def copy_of(frame: Any) -> memoryview:
    """numpy asks for huge pages, which make new memory several times cheaper."""
    return np.frombuffer(frame, np.uint8).copy().data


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
    check_storage(tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if private.is_zero_tensor(tensor):
        tensor = tensor.clone()
    # Not reshape: it keeps the stride of a lone element, and then the view fails.
    return as_bits(tensor).contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def array_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
