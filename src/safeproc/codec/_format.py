"""The frames that users send and store: their version, and the choice of pickle or plain data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._memory import Frames, copy_of
from ._pickling import dump, load
from ._plain import dump_plain, load_plain
from ._typed import check_type, convert

# The first frame starts with the magic, the format's version and one of the two kinds.
_MAGIC, _VERSION = b"SPRC", 1
_PICKLE, _PLAIN = b"P", b"D"


def encode(obj: Any, *, allow_pickle: bool = True, typed: bool = False) -> list[memoryview]:
    """Encode `obj` as a list of read-only buffers, which share no memory with it.

    With `allow_pickle=False`, anything but plain data, tensors and arrays is a TypeError. `typed`
    adds dataclasses and msgspec Structs, for a receiver that gives `decode` their type.
    """
    # A view would dangle once its tensor is resized or moved, and torch has no way to pin one.
    frames = borrowed_frames(obj, allow_pickle, typed)
    return [memoryview(frames[0]), *(copy_of(frame).toreadonly() for frame in frames[1:])]


def borrowed_frames(obj: Any, allow_pickle: bool, typed: bool) -> Frames:
    """The frames of `encode` as views of `obj`. Copy them at once, while holding the result."""
    check_options(allow_pickle)
    parts = dump(obj) if allow_pickle else dump_plain(obj, _checked_flag("typed", typed))
    head = b"%b%c%b%b" % (_MAGIC, _VERSION, _PICKLE if allow_pickle else _PLAIN, parts[0])
    frames = Frames([head, *parts[1:]])
    frames.owners = [parts]
    return frames


def decode(frames: Iterable[Any], *, allow_pickle: bool = True, type: Any = None) -> Any:
    """The object that `encode` was given. It is writable, and shares no memory with `frames`.

    A pickle can run any code. With `allow_pickle=False` the frames run none, and whatever is wrong
    with them is a ValueError. So is an object that cannot be converted to `type`.
    """
    check_options(allow_pickle, type)
    if isinstance(frames, bytes | bytearray | memoryview):
        raise TypeError("decode takes the list of frames that encode returned, not one buffer")
    head, *views = [_flat(frame) for frame in frames] or [memoryview(b"")]
    if len(head) < 6 or head[:4] != _MAGIC:
        raise ValueError("these frames were not made by safeproc.codec.encode")
    if head[4] != _VERSION:
        raise ValueError(f"the frames have format version {head[4]}; this release reads {_VERSION}")
    if head[5:6] not in (_PICKLE, _PLAIN):
        raise ValueError(f"the frames are of the unknown kind {bytes(head[5:6])!r}")
    if head[5:6] == _PLAIN:
        result = load_plain(head[6:], map(copy_of, views))
    elif allow_pickle:
        result = load([head[6:], *map(copy_of, views)])
    else:
        raise ValueError("the frames hold a pickle; pass allow_pickle=True if you trust the sender")
    return result if type is None else convert(result, type)


def check_options(allow_pickle: object, kind: Any = None) -> None:
    _checked_flag("allow_pickle", allow_pickle)
    if kind is not None:
        check_type(kind)


def _checked_flag(name: str, value: object) -> bool:
    """Text is refused, since "False" counts as true."""
    if not isinstance(value, int | np.bool_ | np.integer | None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _flat(frame: Any) -> memoryview:
    view = memoryview(frame)
    return view.cast("B") if view.nbytes and view.c_contiguous else memoryview(view.tobytes())
