"""Any object to a pickle with its buffers beside it, and back. The hot path of every transport."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..process import ByValuePickler
from . import _rebuild
from ._memory import DTYPE_NAMES, Frames, Region, region_of, view_of
from ._reduce import TORCHS_OWN, reduce_array, reduce_to_host, reduce_torch

_MAIN_DEFINITION_LIMIT = 256 << 10
_TOO_LARGE = b""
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
_c_dump, _loads, _referents = pickle.Pickler.dump, pickle.loads, gc.get_referents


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
        self.to_peers = self.receiver_lacks_main = False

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
    def __init__(self) -> None:
        self.output = _Output()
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
        if isinstance(obj, np.ndarray):
            return reduce_array(obj, self.output.place)
        if kind is types.FunctionType or isinstance(obj, type):
            if obj.__module__ not in sys.modules:
                _import_home(obj)
            elif obj.__module__ == "__main__" and (named := self.reduce_main_definition(obj)):
                return named
        elif isinstance(obj, TORCHS_OWN):
            return reduce_torch(obj, self.output.place_tensor, self.output.to_peers)
        return super().reducer_override(obj)

    def reduce_main_definition(self, definition: Any) -> Any:
        """None sends it by value."""
        name = definition.__qualname__
        # Not if the name has gone to another. A copy that was received has no name here.
        if "<" in name or _rebuild._in_main(name) not in (definition, None):
            return None
        copy = _by_value(definition)
        if copy == _TOO_LARGE and self.output.receiver_lacks_main:
            return None
        return _rebuild.main_definition, (name, copy or None)


class _StartPickler(_Pickler):
    def __init__(self, reduce: Callable[[Any], Any]) -> None:
        super().__init__()
        self._reduce = reduce
        self.named: dict[str, Any] = {}  # the definitions of `__main__` that it has met

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._reduce(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced

    def reduce_main_definition(self, definition: Any) -> None:
        if vars(sys.modules["__main__"]).get(name := definition.__qualname__) is definition:
            self.named[name] = definition


class _Start:
    """`named` fills while `obj` is pickled, and so comes second."""

    def __init__(self, obj: Any, named: dict[str, Any]) -> None:
        self._args = obj, named

    def __reduce__(self) -> Any:
        return _with_main_names, self._args


def _with_main_names(obj: Any, definitions: dict[str, Any]) -> Any:
    """Puts the copies that came with `obj` where pickle and `torch.save` look for them."""
    main = vars(sys.modules["__main__"])
    for name in definitions.keys() - main.keys():
        main[name] = definitions[name]
        _rebuild.copies_in_main.add(name)
    return obj


def dump_for_start(obj: Any, reduce: Callable[[Any], Any]) -> Frames:
    """For a new process: all of `__main__` goes by value, and `reduce` has the first word."""
    pickler = _StartPickler(reduce)
    pickler.dump(_Start(obj, pickler.named))
    return pickler.output.take_frames(b"".join([_TENSOR_START, *pickler.output.chunks]))


def _import_home(definition: Any) -> None:
    """As pickle does. cloudpickle would copy np.recarray, since numpy.rec loads only on demand."""
    if str(definition.__module__).partition(".")[0] in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(definition.__module__)


def _new_pickler() -> tuple[_Pickler, _Output, list[bytes], dict[Any, Any]]:
    """With the parts that `dump` needs, since a pickler's attributes are slow to read."""
    pickler = _Pickler()
    return pickler, pickler.output, pickler.output.chunks, pickler.globals_ref


_idle_picklers: list[Any] = []


def dump(
    obj: Any,
    device_type: str | None = None,
    to_peers: bool = False,
    receiver_lacks_main: bool = False,
) -> Any:
    """The frames of `obj`: `Frames`, or just a tuple if there is nothing to keep alive.

    Tensors on `device_type` go to `on_device` in the result. All others go through the host.
    With `to_peers`, what has a meaning only on this rank is refused. A large definition of
    `__main__` goes by its name alone, unless the receiver is known to lack it.
    """
    try:
        parts = _idle_picklers.pop()
    except IndexError:
        parts = _new_pickler()
    pickler, output, chunks, copied_globals = parts
    output.device_type = device_type
    output.to_peers = to_peers
    output.receiver_lacks_main = receiver_lacks_main
    _c_dump(pickler, obj)
    frames: Any
    if output.buffers or device_type:
        frames = output.take_frames(head := b"".join([_TENSOR_START, *chunks]))
    else:
        head = _PLAIN_START + chunks[0] if len(chunks) == 1 else b"".join([_PLAIN_START, *chunks])
        frames = (head,)
    if len(head) < _REUSE_LIMIT and not copied_globals:
        # CPython frees the old memo's entries while its collector can still reach them. So none
        # may end here, where its destructor or another thread could start a collection.
        memoized = _referents(pickler)
        pickler.memo = _MEMO
        del chunks[:], memoized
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
            self._check(obj.numel() * obj.itemsize)
        if isinstance(obj, TORCHS_OWN):
            return reduce_to_host(obj, bytearray)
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
    pickled: bytes | None
    try:
        (pickler := _Bounded()).dump(definition)
        pickled = bytes(pickler.written)
    except Exception as error:  # the name alone is often enough
        pickled = _TOO_LARGE if isinstance(error, OverflowError) else None
    if isinstance(definition, type):
        _pickled_classes[definition] = pickled
    return pickled
