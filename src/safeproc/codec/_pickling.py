"""Any object to a pickle with its buffers beside it, and back. The hot path of every transport."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from ..process import ByValuePickler
from . import _rebuild
from ._memory import DTYPE_NAMES, Frames, Region, region_of, view_of
from ._reduce import reduce_array, reduce_generator, reduce_mesh, reduce_storage, reduce_tensor

_MAIN_DEFINITION_LIMIT = 256 << 10
_REUSE_LIMIT = 4096  # a pickler keeps the size of its buffer, which would slow every small message

_SIMPLE_DTYPES = {
    dtype: (name, dtype.itemsize)
    for dtype, name in DTYPE_NAMES.items()
    if not dtype.is_complex and not name.startswith("q")
}
# Stands in the pickle for the next of our views. A PickleBuffer of the view itself would crash
# CPython before 3.12.7 when the two are collected in a cycle, such as a traceback's.
_NEXT_VIEW = pickle.PickleBuffer(bytearray(1))

_Tensor, _strided = torch.Tensor, torch.strided
_c_dump, _loads = pickle.Pickler.dump, pickle.loads


def _host_tensor() -> None:
    """Stands for `_rebuild.host_tensor`, as the first entry of every pickler's memo.

    With cold caches, looking that function up by name costs a quarter of a small message's time.
    So each pickle starts with ready-made opcodes that put it, or else None, in the receiver's memo.
    """


_seeded = pickle.Pickler(io.BytesIO())
_seeded.memo = {id(_host_tensor): (0, _host_tensor)}
_MEMO = _seeded.memo
_PLAIN_START = pickle.dumps(None, 5)[:-1] + pickle.MEMOIZE + pickle.POP
_TENSOR_START = b"%b\x05%b%b\nhost_tensor\n%b%b" % (
    pickle.PROTO,
    pickle.GLOBAL,
    _rebuild.__name__.encode(),
    pickle.MEMOIZE,
    pickle.POP,
)


class _Output:
    """Where a pickler writes. It is a separate object so that the two form no cycle."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.write = self.chunks.append
        self.buffers: list[pickle.PickleBuffer] = []
        self.sources: list[
            Any
        ] = []  # an array's view or a tensor's region, for each buffer of ours
        self.on_device: list[torch.Tensor] = []
        self.device_type: str | None = None
        self.to_peers = False

    def place(self, source: memoryview | Region) -> object:
        """The result must be the first argument of what the reducer returns, to keep the order."""
        self.sources.append(source)
        return _NEXT_VIEW

    def place_tensor(self, flat: torch.Tensor) -> object:
        if flat.device.type == self.device_type:
            self.on_device.append(flat)
            return len(self.on_device) - 1
        return self.place(region_of(flat.cpu()))

    def take_frames(self, head: bytes) -> Frames:
        frames = Frames([head])
        # Addresses are taken only now, since a reducer may have resized an earlier tensor.
        for source in self.sources:
            frames.append(view_of(source) if type(source) is tuple else source)
        if len(self.sources) < len(self.buffers):  # other libraries' reducers gave the rest
            ours = iter(frames[1:])
            frames[1:] = [
                next(ours) if buffer is _NEXT_VIEW else np.frombuffer(buffer.raw(), np.uint8).data
                for buffer in self.buffers
            ]
        frames.owners, frames.on_device = self.sources, self.on_device
        self.sources, self.on_device = [], []
        self.buffers.clear()
        return frames


class _Pickler(ByValuePickler):
    def __init__(self, main_by_value: bool) -> None:
        self.output = _Output()
        self.main_by_value = main_by_value
        super().__init__(self.output, protocol=5, buffer_callback=self.output.buffers.append)
        self.memo = _MEMO

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _Tensor:
            # Each call into torch counts here, so the common case makes as few as it can.
            simple = _SIMPLE_DTYPES.get(obj.dtype)
            output = self.output
            if (
                simple
                and obj.is_cpu
                and obj.layout is _strided
                and not (obj.requires_grad or obj.is_nested or obj.is_neg() or obj.__dict__)
                and obj.is_contiguous()
                and (size := obj.nbytes)
                and output.device_type != "cpu"
                and (start := obj.data_ptr())
            ):
                name, itemsize = simple
                storage = obj.untyped_storage()
                output.sources.append((storage, start - storage.data_ptr(), size))
                if obj.ndim == 1:
                    return _host_tensor, (_NEXT_VIEW, name, (size // itemsize,), (1,))
                return _host_tensor, (_NEXT_VIEW, name, (*obj.shape,), obj.stride())
        if isinstance(obj, _Tensor):
            return reduce_tensor(obj, self.output.place_tensor)
        if isinstance(obj, np.ndarray):
            return reduce_array(obj, self.output.place)
        if kind is torch.UntypedStorage or kind is torch.TypedStorage:
            return reduce_storage(obj)
        if kind is torch.Generator:
            return reduce_generator(obj)
        if isinstance(obj, DeviceMesh):
            return reduce_mesh(obj, self.output.to_peers)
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


def _new_pickler(main_by_value: bool) -> tuple[_Pickler, _Output, list[bytes], dict[Any, Any]]:
    """With the parts that `dump` needs, since a pickler's attributes are slow to read."""
    pickler = _Pickler(main_by_value)
    return pickler, pickler.output, pickler.output.chunks, pickler.globals_ref


_idle_picklers: list[Any] = []


def dump(
    obj: Any, device_type: str | None = None, to_peers: bool = False, main_by_value: bool = False
) -> Any:
    """The frames of `obj`: `Frames`, or just a tuple if there is nothing to keep alive.

    Tensors on `device_type` go to `on_device` in the result. All others go through the host.
    With `to_peers`, what has a meaning only on this rank is refused.
    """
    try:
        parts = _new_pickler(True) if main_by_value else _idle_picklers.pop()
    except IndexError:
        parts = _new_pickler(False)
    pickler, output, chunks, copied_globals = parts
    output.device_type = device_type
    output.to_peers = to_peers
    _c_dump(pickler, obj)
    frames: Any
    if output.buffers or device_type:
        frames = output.take_frames(head := b"".join([_TENSOR_START, *chunks]))
    else:
        head = _PLAIN_START + chunks[0] if len(chunks) == 1 else b"".join([_PLAIN_START, *chunks])
        frames = (head,)
    if len(head) < _REUSE_LIMIT and not (main_by_value or copied_globals):
        pickler.memo = _MEMO
        del chunks[:]
        _idle_picklers.append(parts)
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
