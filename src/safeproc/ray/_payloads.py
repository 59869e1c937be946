"""The codec's frames inside Ray's messages and object store."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from ._extra import import_ray
from ._private_ray import dump_reference, share_class_tables

_PICKLABLE_DTYPES = {
    *("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"),
    *("float16", "bfloat16", "float32", "float64"),
    *("qint8", "quint8", "qint32", "quint4x2", "quint2x4"),
}


@dataclasses.dataclass(frozen=True)
class _Packed:
    value: Any

    def __reduce__(self) -> Any:
        from ..codec import _borrowed_frames as borrowed_frames

        return _unpack, (_buffers(borrowed_frames(self.value, allow_pickle=True, typed=False)),)


def _buffers(frames: Sequence[Any]) -> list[pickle.PickleBuffer]:
    """Ray copies these straight into its store, and the receiver copies them out."""
    from ..codec import _owning_view as owning_view

    return [pickle.PickleBuffer(owning_view(frame, frames)) for frame in frames]


def _unpack(frames: Sequence[Any]) -> Any:
    from .. import codec

    agree_with_rays_pickler()
    return codec.decode(frames)


def pack(obj: Any) -> Any:
    """Wrap an argument, a result or what goes to `ray.put`. It arrives as `obj`, by the codec.

    So every dtype arrives, and a write to what arrived never changes the object store.
    """
    agree_with_rays_pickler()
    return _Packed(obj)


@functools.cache
def agree_with_rays_pickler() -> None:
    ray = import_ray()
    share_class_tables()
    # Only Ray knows how to send references and actor handles.
    for kind in (ray.ObjectRef, ray.actor.ActorHandle):
        copyreg.pickle(kind, lambda obj: ray.cloudpickle.CloudPickler.dispatch[type(obj)](obj))


def send_every_dtype() -> None:
    """Make Ray's pickler use the codec where torch's own pickle would not load. Loads no torch."""
    pickler = import_ray().cloudpickle.CloudPickler
    usual = pickler.reducer_override

    def reducer_override(self: Any, obj: Any) -> Any:
        is_tensor = isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))
        if is_tensor and str(obj.dtype).removeprefix("torch.") not in _PICKLABLE_DTYPES:
            from ..codec import _reduce_to_host as reduce_to_host

            return reduce_to_host(obj, bytearray)
        return usual(self, obj)

    pickler.reducer_override = reducer_override


class InObjectStore:
    """Frames that Ray keeps while this is alive. Unpickling it gives the object in them."""

    def __init__(self, frames: Sequence[Any]) -> None:
        self._reference = import_ray().put(_buffers(frames))

    def __reduce__(self) -> Any:
        return _fetch, (dump_reference(self._reference),)


def _fetch(reference: bytes) -> Any:
    from ..codec import _copy_of as copy_of, _load as load

    return load([*map(copy_of, import_ray().get(pickle.loads(reference)))])
