"""How each kind of tensor and array is taken apart. `_rebuild` puts them together."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _private_torch as private
from . import _rebuild
from ._memory import DTYPE_NAMES, array_bytes, check_storage, flat_bytes, region_of, view_of

TORCHS_OWN = (
    *(torch.Tensor, torch.UntypedStorage, torch.TypedStorage),
    *(torch.Generator, torch.dtype, DeviceMesh),
)
_STOCK_REDUCERS: Any = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def reduce_torch(obj: Any, place: Callable[[torch.Tensor], object], to_peers: bool) -> Any:
    """For an instance of one of `TORCHS_OWN`."""
    if isinstance(obj, torch.Tensor):
        return reduce_tensor(obj, place)
    if isinstance(obj, DeviceMesh):
        return reduce_mesh(obj, to_peers)
    kind = type(obj)
    if kind is torch.UntypedStorage or kind is torch.TypedStorage:
        return reduce_storage(obj)
    if kind is torch.Generator:
        return reduce_generator(obj)
    return (_rebuild.dtype, (DTYPE_NAMES[obj],)) if kind is torch.dtype else NotImplemented


def reduce_to_host(obj: Any, place: Callable[[memoryview], object]) -> Any:
    """For other picklers. `place` copies bytes into what arrives as a writable buffer."""
    if not isinstance(obj, TORCHS_OWN):
        return NotImplemented

    def place_tensor(flat: torch.Tensor) -> object:
        region = region_of(flat.cpu())  # which keeps the view's memory alive
        return place(view_of(region))

    return reduce_torch(obj, place_tensor, False)


def reduce_tensor(tensor: torch.Tensor, place: Callable[[torch.Tensor], object]) -> Any:
    """`place` takes a tensor's bytes, and returns what stands for them in the pickle."""
    kind = type(tensor)
    if kind.__reduce_ex__ not in _STOCK_REDUCERS or kind in copyreg.dispatch_table:
        return NotImplemented
    if kind.__name__ == "AsyncCollectiveTensor":  # its bytes may still be on their way
        tensor.trigger_wait()  # type: ignore[attr-defined]
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        outer, (inner, _, details, state) = _STOCK_REDUCERS[0](tensor, 5)
        if inner is private.wrapper_subclass_rebuilder():  # its inner tensors come back here
            return outer, (_rebuild.wrapper, kind, details, state)
    if kind is not torch.Tensor or tensor.__dict__:
        with private.without_subclasses():
            arguments = kind, tensor.detach(), tensor.requires_grad
        state = private.get_object_state(tensor) or None
        return _rebuild.subclass, arguments, state, None, None, _rebuild.tensor_state
    if tensor.is_meta:
        return NotImplemented
    if tensor.is_quantized:
        if tensor.dtype not in (torch.quint4x2, torch.quint2x4):  # those share bytes
            check_storage(tensor)
        if tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor = _rebuild.quietly(tensor.clone, [])
        return _rebuild.quietly, _rebuild.quietly(tensor.__reduce_ex__, [5])
    if tensor.is_nested:
        return _rebuild.nested, (tensor.detach().unbind(), tensor.dtype, tensor.requires_grad)
    if tensor.is_mkldnn:
        return _rebuild.mkldnn, (tensor.detach().to_dense(), tensor.requires_grad)
    if tensor.layout != torch.strided:
        return _reduce_sparse(tensor)
    return _reduce_strided(tensor, place)


def _reduce_strided(tensor: torch.Tensor, place: Callable[[torch.Tensor], object]) -> Any:
    """Send each covered element once, and keep the order of the dimensions in memory."""
    check_storage(tensor)
    shape, old_strides = tuple(tensor.shape), tensor.stride()
    sent_shape = tuple(n if step else min(n, 1) for n, step in zip(shape, old_strides, strict=True))
    order = sorted(range(len(shape)), key=lambda dim: -old_strides[dim])
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(sent_shape[dim], 1)
    covered = tensor.detach()[tuple(map(slice, sent_shape))].permute(order)
    data = place(flat_bytes(covered)) if tensor.numel() else None
    layout = DTYPE_NAMES[tensor.dtype], sent_shape, tuple(strides), shape
    return _rebuild.tensor, (data, *layout, tensor.device.type, tensor.requires_grad)


def _reduce_sparse(tensor: torch.Tensor) -> Any:
    plain = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        parts = private.sparse_parts(plain)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [plain.crow_indices(), plain.col_indices(), plain.values()]
    else:
        parts = [plain.ccol_indices(), plain.row_indices(), plain.values()]
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    shape = tuple(tensor.shape)
    return _rebuild.sparse, (tensor.layout, parts, shape, coalesced, tensor.requires_grad)


def reduce_storage(storage: Any) -> Any:
    typed = isinstance(storage, torch.TypedStorage)
    raw = private.untyped(storage) if typed else storage
    data = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw)
    return _rebuild.storage, (data, storage.dtype if typed else None)


def reduce_generator(generator: torch.Generator) -> Any:
    """Its state must stay on the CPU, wherever the receiver wants tensors."""
    return _rebuild.generator, (generator.device.type, generator.get_state().numpy())


def reduce_mesh(mesh: Any, to_peers: bool) -> Any:
    """Every DTensor holds a mesh. On another rank, its shard would pass for that rank's own."""
    if to_peers:
        raise TypeError(
            "a DTensor or a DeviceMesh belongs to its rank; send full_tensor(), to_local() or "
            "the mesh's shape"
        )
    rank = dist.get_rank() if dist.is_initialized() else None
    return _rebuild.rank_bound, (type(mesh), rank), mesh.__reduce_ex__(5)[2]


def reduce_array(array: np.ndarray[Any, Any], place: Callable[[memoryview], object]) -> Any:
    kind: Any = type(array)
    if array.dtype.hasobject or not array.itemsize or kind in copyreg.dispatch_table:
        return NotImplemented
    if kind is not np.ndarray:
        if kind is np.ma.MaskedArray:
            masked: Any = array
            return _rebuild.masked_array, (kind, masked.data, *private.mask_and_fill_value(masked))
        hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
        if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
            return NotImplemented
        array = np.asarray(array)
    subtype = None if kind is np.ndarray else kind
    if 0 in array.strides and array.size > 1:
        covered = array[tuple(slice(None if step else 1) for step in array.strides)]
        if covered.size < array.size:
            return _rebuild.expanded_array, (covered, array.shape, subtype)
    order = "F" if array.flags.fnc else "C"
    data = place(array_bytes(array.T if order == "F" else array)) if array.size else None
    return _rebuild.array, (data, array.dtype, array.shape, order, subtype)
