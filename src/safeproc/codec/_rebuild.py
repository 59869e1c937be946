"""The functions that encoded frames call to rebuild their objects.

Stored frames name this module, these functions and their arguments: never move or change them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pickle
import re
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .. import _private_torch as private
from ..tensors import _bind_thread as bind_thread, _resolve_device as resolve_device
from ._memory import DTYPES, as_bits

# The device that the receiver asked for, and the bytes that came from device to device.
arrival: contextvars.ContextVar[tuple[torch.device | None, Sequence[torch.Tensor]]]
arrival = contextvars.ContextVar("arrival", default=(None, ()))

_IGNORE = ("ignore", re.compile(""), UserWarning, None, 0)  # equal to no filter of the user's


def host_tensor(
    data: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """The common case: a dense CPU tensor with elements."""
    result = torch.frombuffer(data, dtype=DTYPES[dtype])
    if len(shape) != 1 or len(data) != shape[0] * result.itemsize:
        result.as_strided_(shape, strides)
    device = arrival.get()[0]
    return result if device is None else _moved(result, device)


def tensor(
    data: Any,
    dtype: str,
    sent_shape: tuple[int, ...],
    strides: tuple[int, ...],
    shape: tuple[int, ...],
    device_type: str,
    requires_grad: bool,
) -> torch.Tensor:
    """Any strided tensor. `data` is its bytes, or their place among those on the device."""
    device, on_device = arrival.get()
    if 0 in shape:
        bits = torch.empty(0, dtype=torch.uint8, device="cpu")
    else:
        bits = on_device[data] if type(data) is int else torch.frombuffer(data, dtype=torch.uint8)
    result = bits.view(DTYPES[dtype]).as_strided_(sent_shape, strides)
    if device is None and bits.device.type != device_type and _has(device_type):
        device = resolve_device(device_type)  # the current one, not the sender's
    if device is not None:
        result = _moved(result, device)
    if shape != sent_shape:  # an expanded tensor cannot be written to
        result = as_bits(result).expand(shape).contiguous().view(result.dtype)
    return result.detach().requires_grad_(requires_grad)


def _has(device_type: str) -> bool:
    return bool(getattr(getattr(torch, device_type, None), "is_available", bool)())


def _moved(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    return as_bits(source).to(device).view(source.dtype)


def subclass(kind: type[torch.Tensor], plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    result: torch.Tensor = private.make_subclass(kind, plain, requires_grad)
    return result


def wrapper(*details: Any) -> torch.Tensor:
    """A subclass with no memory of its own. It is on the device that its inner tensors land on."""
    *layout, theirs, requires_grad = details
    device = arrival.get()[0] or torch.device(theirs.type if _has(theirs.type) else "cpu")
    if theirs.type == "meta":
        device = theirs
    elif device.index is None and device.type not in ("cpu", "meta"):
        device = resolve_device(device.type)
    layout += device, requires_grad
    result: torch.Tensor = private.wrapper_subclass_rebuilder()(*layout)
    return result


def tensor_state(target: torch.Tensor, state: Any) -> None:
    if type(target).__setstate__ is torch.Tensor.__setstate__:
        private.set_object_state(target, state)
    else:
        target.__setstate__(state)


def sparse(
    layout: torch.layout,
    parts: Sequence[torch.Tensor],
    shape: tuple[int, ...],
    coalesced: bool,
    requires_grad: bool,
) -> torch.Tensor:
    # torch's own function keeps every result in a global list, which would pin its memory.
    options: dict[str, Any] = {"device": parts[0].device, "check_invariants": False}
    make: Any = functools.partial(torch.sparse_compressed_tensor, layout=layout)
    if layout == torch.sparse_coo:
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=coalesced)
    result: torch.Tensor = quietly(functools.partial(make, **options), (*parts, shape))
    return result.requires_grad_(requires_grad)


def nested(parts: Sequence[torch.Tensor], kind: torch.dtype, requires_grad: bool) -> torch.Tensor:
    device = parts[0].device if parts else "cpu"
    make = functools.partial(torch.nested.nested_tensor, dtype=kind, device=device)
    result: torch.Tensor = quietly(make, [list(parts)])
    return result.requires_grad_(requires_grad)


def mkldnn(dense: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """The layout exists only on the CPU."""
    result: torch.Tensor = quietly(dense.to_mkldnn, []) if dense.is_cpu else dense
    return result.requires_grad_(requires_grad)


def quietly(function: Any, args: Sequence[Any]) -> Any:
    """The sender has had torch's notice that a layout is in beta, or deprecated."""
    # Not catch_warnings: two threads in it can leave the process with the wrong filters.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)
    try:
        return function(*args)
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_IGNORE)


def generator(device_type: str, state: np.ndarray[Any, Any]) -> torch.Generator:
    bind_thread()
    return torch.Generator(device_type).set_state(torch.from_numpy(state))


def storage(data: torch.Tensor, kind: torch.dtype | None) -> Any:
    raw = data.untyped_storage()
    return raw if kind is None else torch.TypedStorage(wrap_storage=raw, dtype=kind, _internal=True)


def rank_bound(kind: Any, rank: int | None) -> Any:
    """A blank instance of something that is right only on `rank`, or outside any group."""
    if rank is not None and dist.is_initialized() and dist.get_rank() != rank:
        raise pickle.UnpicklingError(
            f"a DTensor or a DeviceMesh of rank {rank} cannot be used on rank {dist.get_rank()}; "
            "send full_tensor() or to_local()"
        )
    return kind.__new__(kind)


def dtype(name: str) -> torch.dtype:
    return DTYPES[name]


def array(
    data: Any, kind: np.dtype[Any], shape: tuple[int, ...], order: Any, subtype: Any
) -> np.ndarray[Any, Any]:
    result: np.ndarray[Any, Any] = np.ndarray(shape, kind, data, order=order)
    return result if subtype is None else result.view(subtype)


def expanded_array(covered: Any, shape: tuple[int, ...], subtype: Any) -> np.ndarray[Any, Any]:
    result = np.broadcast_to(covered, shape).copy()
    return result if subtype is None else result.view(subtype)


def masked_array(kind: Any, data: Any, mask: Any, fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value).view(kind)


def main_definition(name: str, by_value: bytes | None) -> Any:
    """A class or function of the sender's `__main__`: ours of that name, or else a copy."""
    if (ours := _in_main(name)) is not None:
        if by_value is not None and type(ours) is types.FunctionType:
            with contextlib.suppress(Exception):
                if (theirs := _load_once(by_value)).__code__ != ours.__code__:
                    return theirs  # defined again since this process was forked
        return ours
    if by_value is None:
        raise pickle.UnpicklingError(
            f"this process has no __main__.{name}, and the globals that it uses were too large or "
            "could not be pickled; define it in a module that both sides can import"
        )
    return _load_once(by_value)


# The names in `__main__` that came by value with the start of this process.
copies_in_main: set[str] = set()


def _in_main(name: str) -> Any:
    """A copy does not count, since the sender may have a newer definition."""
    if name.partition(".")[0] in copies_in_main:
        return None
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    # multiprocessing's spawn runs the script under the second name.
    return found if getattr(found, "__module__", None) in ("__main__", "__mp_main__") else None


_load_once = functools.lru_cache(maxsize=128)(pickle.loads)
