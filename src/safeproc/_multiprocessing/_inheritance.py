"""The arguments of an engine that only a starting child can be given, as a fork is given them.

They are shared memory, sockets, and multiprocessing's queues, locks and values.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import Any

from .._private_cpython import inheriting, multiprocessing_reducers
from ._attachments import Attachments, expect

_CTYPES = ctypes.Array, ctypes.Structure, ctypes.Union, ctypes.c_int.__base__
_inherited: Callable[[], Sequence[Any]] = list


class Inheritance:
    """The owner's side. `reduce` sets them aside, and each child gets them from `dump`."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def reduce(self, obj: Any) -> Any:
        from ._tensors import is_shared, reduce_view

        if not (is_shared(obj) or _is_multiprocessings(type(obj))):
            return reduce_view(obj)
        self._objects.append(obj)
        return _take, (len(self._objects) - 1,)

    def dump(self) -> tuple[bytes, Attachments]:
        with (attachments := Attachments()).collecting():
            return bytes(attachments.dumps(self._objects)), attachments


def is_in_shared_memory(obj: Any) -> bool:
    from ._tensors import reduce_view

    return reduce_view(obj) is not NotImplemented


def _is_multiprocessings(kind: type) -> bool:
    if issubclass(kind, (socket.socket, *_CTYPES)):  # type: ignore[arg-type]
        return kind in multiprocessing_reducers()
    return any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__)


def inherit(pickled: bytes, fds: Sequence[int]) -> None:
    """The child's side. They load with the arguments, where an error reaches the owner."""
    global _inherited

    @functools.cache
    def load() -> Any:
        expect(fds)
        with inheriting():
            return pickle.loads(pickled)

    _inherited = load


def _take(index: int) -> Any:
    return _inherited()[index]
