"""Any object to a pickle with its buffers beside it, and back. The hot path of every transport."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..process._by_value import ByValuePickler
from . import _rebuild
from ._memory import ADDRESS_SPACE, DTYPE_NAMES, Frames, host_view
from ._reduce import reduce_array, reduce_generator, reduce_storage, reduce_tensor

_MAIN_DEFINITION_LIMIT = 256 << 10
_REUSE_LIMIT = 4096  # after a larger pickle, clearing the memo costs more than a new pickler

_SIMPLE_DTYPES = {
    dtype: name
    for dtype, name in DTYPE_NAMES.items()
    if not dtype.is_complex and not name.startswith("q")
}
# Stands in the pickle for the next of our views. A PickleBuffer of the view itself would crash
# CPython before 3.12.7 when the two are collected in a cycle, such as a traceback's.
_NEXT_VIEW = pickle.PickleBuffer(bytearray(1))

_Tensor, _strided = torch.Tensor, torch.strided
_host_tensor, _c_dump, _loads = _rebuild.host_tensor, pickle.Pickler.dump, pickle.loads


class _Output:
    """Where a pickler writes. It is a separate object so that the two form no cycle."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.write = self.chunks.append
        self.buffers: list[pickle.PickleBuffer] = []
        self.views: list[memoryview] = []
        self.owners: list[object] = []
        self.on_device: list[torch.Tensor] = []
        self.device_type: str | None = None

    def place_view(self, view: memoryview) -> object:
        """The result must be the first argument of what the reducer returns, to keep the order."""
        self.views.append(view)
        return _NEXT_VIEW

    def place_tensor(self, flat: torch.Tensor) -> object:
        if flat.device.type == self.device_type:
            self.on_device.append(flat)
            return len(self.on_device) - 1
        self.owners.append(flat := flat.cpu())
        return self.place_view(host_view(flat))

    def all_views(self) -> list[memoryview]:
        """Ours, and among them those that other libraries' reducers gave."""
        ours = iter(self.views)
        return [
            next(ours) if buffer is _NEXT_VIEW else np.frombuffer(buffer.raw(), np.uint8).data
            for buffer in self.buffers
        ]


class _Pickler(ByValuePickler):
    def __init__(self, main_by_value: bool = False) -> None:
        self.output = _Output()
        self.main_by_value = main_by_value
        super().__init__(self.output, protocol=5, buffer_callback=self.output.buffers.append)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _Tensor:
            # Each call into torch counts here, so the common case makes as few as it can.
            name = _SIMPLE_DTYPES.get(obj.dtype)
            output = self.output
            if (
                name
                and obj.is_cpu
                and obj.layout is _strided
                and not (obj.requires_grad or obj.is_nested or obj.is_neg() or obj.__dict__)
                and obj.is_contiguous()
                and (size := obj.nbytes)
                and (start := obj.data_ptr())
                and output.device_type != "cpu"
            ):
                output.owners.append(obj)
                output.views.append(ADDRESS_SPACE[start : start + size])
                return _host_tensor, (_NEXT_VIEW, name, (*obj.shape,), obj.stride())
        elif obj is _host_tensor:
            return NotImplemented
        if isinstance(obj, _Tensor):
            return reduce_tensor(obj, self.output.place_tensor)
        if isinstance(obj, np.ndarray):
            return reduce_array(obj, self.output.place_view)
        if kind is torch.UntypedStorage or kind is torch.TypedStorage:
            return reduce_storage(obj)
        if kind is torch.Generator:
            return reduce_generator(obj)
        if kind is torch.dtype:
            return _rebuild.dtype, (DTYPE_NAMES[obj],)
        if kind is types.FunctionType or isinstance(obj, type):
            if obj.__module__ not in sys.modules:
                _import_home(obj)
            elif (
                obj.__module__ == "__main__"
                and "<" not in obj.__qualname__
                and not self.main_by_value
                # Not if the name has gone to another. A copy that was received has no name here.
                and _rebuild._in_main(obj.__qualname__) in (obj, None)
            ):
                return _rebuild.main_definition, (obj.__qualname__, _by_value(obj))
        return super().reducer_override(obj)


def _import_home(definition: Any) -> None:
    """As pickle does. cloudpickle would copy np.recarray, since numpy.rec loads only on demand."""
    if str(definition.__module__).partition(".")[0] in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(definition.__module__)


_idle_picklers: list[_Pickler] = []


def dump(obj: Any, device_type: str | None = None, *, main_by_value: bool = False) -> Any:
    """The frames of `obj`: `Frames`, or just a tuple if there is nothing to keep alive.

    Tensors on `device_type` go to `on_device` in the result. All others go through the host.
    """
    try:
        pickler = _Pickler(True) if main_by_value else _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    output = pickler.output
    output.device_type = device_type
    _c_dump(pickler, obj)
    head = b"".join(output.chunks)
    frames: Any = (head,)
    if output.buffers or device_type:
        views = output.views if len(output.views) == len(output.buffers) else output.all_views()
        frames = Frames((head, *views))
        frames.owners, frames.on_device = output.owners, output.on_device
        output.owners, output.on_device = [], []
        output.buffers.clear()
        output.views.clear()
    if len(head) < _REUSE_LIMIT and not (main_by_value or pickler.globals_ref):
        pickler.clear_memo()
        output.chunks.clear()
        _idle_picklers.append(pickler)
    return frames


def load(
    frames: Sequence[Any], device: torch.device | None = None, on_device: Sequence[Any] = ()
) -> Any:
    """The result takes over the buffers, which must be writable, aligned and nobody else's."""
    if device is None and not on_device:
        return _loads(frames[0], buffers=frames[1:]) if len(frames) > 1 else _loads(frames[0])
    token = _rebuild.arrival.set((device, on_device))
    try:
        return _loads(frames[0], buffers=frames[1:])
    finally:
        _rebuild.arrival.reset(token)


class _Bounded(ByValuePickler):
    """Gives up early on a definition that drags a large global along."""

    def __init__(self) -> None:
        self.written = bytearray()
        super().__init__(self)

    def write(self, chunk: Any) -> None:
        self._check(len(self.written) + memoryview(chunk).nbytes)
        self.written += chunk

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _Tensor):
            self._check(obj.untyped_storage().nbytes())
        return super().reducer_override(obj)

    @staticmethod
    def _check(size: int) -> None:
        if size > _MAIN_DEFINITION_LIMIT:
            raise OverflowError


_pickled_classes: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()


def _by_value(definition: Any) -> bytes | None:
    """For a receiver whose `__main__` lacks it. A class is pickled once, a function each time."""
    if definition in _pickled_classes:
        return _pickled_classes[definition]
    pickled = None
    with contextlib.suppress(Exception):  # the name alone is often enough
        pickler = _Bounded()
        pickler.dump(definition)
        pickled = bytes(pickler.written)
    if isinstance(definition, type):
        _pickled_classes[definition] = pickled
    return pickled
