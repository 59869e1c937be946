"""Objects to frames and back. The bytes of tensors and arrays travel in frames of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._memory import owning_view
from ._pickling import dump, load
from ._plain import dump_plain, load_plain

__all__ = ["decode", "encode"]

# The first frame starts with the magic, the format's version and one of the two kinds.
_MAGIC, _VERSION = b"SPRC", 1
_PICKLE, _PLAIN = b"P", b"D"


def encode(obj: Any, *, allow_pickle: bool = True) -> list[memoryview]:
    """Encode `obj` as a list of buffers.

    The buffers are read-only and may share memory with `obj`, so send or copy them before it
    changes. With `allow_pickle=False`, anything but plain data, tensors and arrays is a TypeError.
    """
    frames = dump(obj) if allow_pickle else dump_plain(obj)
    head = b"%b%c%b%b" % (_MAGIC, _VERSION, _PICKLE if allow_pickle else _PLAIN, frames[0])
    return [memoryview(head), *(owning_view(frame, frames).toreadonly() for frame in frames[1:])]


def decode(frames: Iterable[Any], *, allow_pickle: bool = True) -> Any:
    """The object that `encode` was given. It is writable, and shares no memory with `frames`.

    A pickle can run any code. With `allow_pickle=False` nothing runs, and whatever is wrong with
    the frames is a ValueError.
    """
    if isinstance(frames, bytes | bytearray | memoryview):
        raise TypeError("decode takes the list of frames that encode returned, not one buffer")
    head, *views = [_flat(frame) for frame in frames] or [memoryview(b"")]
    if len(head) < 6 or head[:4] != _MAGIC:
        raise ValueError("these frames were not made by safeproc.codec.encode")
    if head[4] != _VERSION:
        raise ValueError(f"the frames have format version {head[4]}; this release reads {_VERSION}")
    if head[5:6] not in (_PICKLE, _PLAIN):
        raise ValueError(f"the frames are of the unknown kind {bytes(head[5:6])!r}")
    buffers = (np.frombuffer(view, np.uint8).copy().data for view in views)
    if head[5:6] == _PLAIN:
        return load_plain(head[6:], buffers)
    if not allow_pickle:
        raise ValueError("the frames hold a pickle; pass allow_pickle=True if you trust the sender")
    return load([head[6:], *buffers])


def _flat(frame: Any) -> memoryview:
    view = memoryview(frame)
    return view.cast("B") if view.nbytes and view.c_contiguous else memoryview(view.tobytes())
