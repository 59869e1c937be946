"""Tensors for another process of this host: a shared one stays shared, and any other is copied.

torch's own reducers move every tensor into shared memory, where the receiver's writes reach the
sender, and the receiver can fetch it only while the sender lives.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage

from .. import _private_torch as private
from ..codec import _reduce_to_host as reduce_to_host
from ..process import Descriptor
from ._attachments import Attachments

_INLINE_LIMIT = 4096


def is_shared(obj: Any) -> bool:
    """Whether it is a storage whose writes other processes see. A mapped checkpoint is none."""
    if type(obj) is not torch.UntypedStorage or obj.device.type != "cpu" or not obj.is_shared():
        return False
    return obj.filename is not None or not private.is_mapped_file(obj)


def reduce_view(obj: Any) -> Any:
    """A tensor in shared memory, as its storage and its place in that."""
    if type(obj) is not torch.Tensor or obj.layout != torch.strided or vars(obj):
        return NotImplemented
    if obj.is_nested or obj.is_quantized or private.is_zero_tensor(obj):
        return NotImplemented
    if not is_shared(storage := obj.untyped_storage()):
        return NotImplemented
    place = obj.storage_offset(), tuple(obj.shape), obj.stride()
    return _view, (storage, obj.dtype, place, obj.is_conj(), obj.is_neg(), obj.requires_grad)


def _view(
    storage: Any, dtype: torch.dtype, place: Any, conj: bool, neg: bool, requires_grad: bool
) -> torch.Tensor:
    view = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)
    view = private.negative_view(view) if neg else view
    return (view.conj() if conj else view).detach().requires_grad_(requires_grad)


def reduce_for(attachments: Attachments, obj: Any, copies_devices: bool) -> Any:
    if is_shared(obj):
        if private.is_mapped_file(obj):
            return _map, (os.path.abspath(obj.filename), obj.nbytes())
        attachments.owners.append(obj)
        with attachments.collecting():
            return reduce_storage(obj)
    if isinstance(obj, torch.Tensor) and obj.is_cuda and not copies_devices:
        return NotImplemented  # torch shares it, for as long as the sender keeps it
    if (view := reduce_view(obj)) is not NotImplemented:
        return view
    return reduce_to_host(obj, functools.partial(_place, attachments))


def _map(path: str, size: int) -> Any:
    return torch.UntypedStorage.from_file(path, True, size)


def _place(attachments: Attachments, data: memoryview) -> object:
    if len(data) <= _INLINE_LIMIT:
        return bytearray(data)
    file = attachments.file()
    with open(file.descriptor.fd, "ab", closefd=False) as writer:
        start = writer.tell()
        writer.write(data)
    return _InFile(file, start, len(data))


@dataclasses.dataclass
class _InFile:
    file: object
    start: int
    size: int

    def __reduce__(self) -> Any:
        return _read, (self.file, self.start, self.size)


def _read(file: Descriptor, start: int, size: int) -> memoryview:
    """A copy, since a mapping would cost the receiver a descriptor for each tensor it keeps."""
    data = np.empty(size, np.uint8).data
    with open(file.fd, "rb", closefd=False) as reader:
        reader.seek(start)
        reader.readinto(data)
    return data
