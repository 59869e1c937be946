"""Mapped ranges of a memory file.

Python's mmap keeps a descriptor for each mapping, which would limit how many results can be held.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import itertools
import mmap
import os
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

PAGE = mmap.PAGESIZE


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
    library.mmap.argtypes = [pointer, size, number, number, number, offset]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, number]
    library.fallocate.argtypes = [number, number, offset, offset]
    library.sem_init.argtypes = [pointer, number, ctypes.c_uint]
    return library


class Span(ctypes.c_ubyte * (sys.maxsize // 2)):  # type: ignore[misc]
    """Memory at an address. Views of it, and tensors over those, keep the object alive."""

    when_gone: object  # a finalizer

    def view(self, size: int) -> memoryview:
        return memoryview(self).cast("B")[:size]


def finalizer(action: Callable[..., object], *args: Any) -> object:
    """Calls `action` when it is dropped.

    Python loses a Ctrl-C that strikes in a finalizer, and a `__del__` cannot catch every one.
    """
    once = itertools.starmap(action, [args])

    def wait() -> Iterator[None]:
        try:
            try:
                yield
            except GeneratorExit:
                list(once)
        except KeyboardInterrupt:
            list(once)  # if it had not begun
            _thread.start_new_thread(os.kill, (os.getpid(), signal.SIGINT))

    next(waiting := wait())
    return waiting


class Mapping(Span):
    """Unmapped when its last view is gone."""

    address: int
    size: int


def map_range(fd: int, offset: int, size: int, flags: int) -> Mapping:
    # Both calls run inside C iterators, so that Ctrl-C cannot come between them and this list.
    addresses: list[int] = []
    unmap = finalizer(list, map(libc().munmap, addresses, [size]))
    request = None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset
    addresses += itertools.starmap(libc().mmap, [request])
    if addresses == [-1]:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mapping: Mapping = Mapping.from_address(addresses[0])
    mapping.address, mapping.size, mapping.when_gone = addresses[0], size, unmap
    return mapping


def range_lock(offset: int, size: int, *, exclusive: bool = False) -> bytes:
    """A struct flock."""
    import fcntl

    return struct.pack("hhqqq", fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, 0, offset, size, 0)
