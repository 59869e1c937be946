"""The codec's frames inside Ray's messages and object store."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import marshal
import pickle
from collections.abc import Sequence
from typing import Any

from ._extra import import_ray

INLINE_LIMIT = 32 << 10


@dataclasses.dataclass(frozen=True)
class _Packed:
    value: Any

    def __reduce__(self) -> Any:
        from ..codec._format import borrowed_frames

        return _unpack, (_buffers(borrowed_frames(self.value, allow_pickle=True, typed=False)),)


def _buffers(frames: Sequence[Any]) -> list[pickle.PickleBuffer]:
    """Ray copies these straight into its store, and the receiver copies them out."""
    from ..codec._memory import owning_view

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
    import cloudpickle.cloudpickle as ours

    ray = import_ray()
    # Ray has its own copy of cloudpickle. A class that came by both must still be one class.
    for name in ("_DYNAMIC_CLASS_TRACKER_BY_CLASS", "_DYNAMIC_CLASS_TRACKER_BY_ID"):
        table = getattr(ray.cloudpickle.cloudpickle, name)
        for key, value in list(getattr(ours, name).items()):
            table.setdefault(key, value)
        setattr(ours, name, table)
    # Only Ray knows how to send references and actor handles.
    for kind in (ray.ObjectRef, ray.actor.ActorHandle):
        copyreg.pickle(kind, lambda obj: ray.cloudpickle.CloudPickler.dispatch[type(obj)](obj))


def to_message(header: tuple[Any, ...], frames: Sequence[Any]) -> Any:
    """Plain values and encoded frames as one value for Ray, which carries bytes most cheaply."""
    if len(frames) == 1 and len(frames[0]) <= INLINE_LIMIT:
        return marshal.dumps((header, (frames[0],)))
    return header, _buffers(frames)


def from_message(message: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    if type(message) is bytes:
        return marshal.loads(message)  # type: ignore[no-any-return]
    from ..codec._memory import copy_of

    header, frames = message
    return header, [*map(copy_of, frames)]
