"""The reader's side of large messages: private, writable views that cost no copy.

A segment is mapped copy-on-write. Pages that the reader never writes still show the writer's
memory, so the writer must leave the segment alone for as long as any view of it lives.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
from typing import Any

from ._layout import unpack, unpack_copy
from ._mapping import PAGE, Mapping, Span, finalizer, libc, map_range, range_lock

MAX_LEASES = 1024  # beyond that results are copied: the kernel limits a process's mappings

_CACHED_MAPPINGS = 8
_EAGER_COPIES = 31  # after a result that was mostly written to, before a view is tried again
_MADV_POPULATE_READ = 22
# Top bytes of /proc/self/pagemap entries: "absent", or "a page of the file".
_UNWRITTEN = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)

_Window = tuple[memoryview, Mapping]  # a segment's flags, and its private mapping
_leased: dict[tuple[ArenaReader, int], int] = {}  # by reader and offset, the size


class ArenaReader:
    """Owns `fd`, a descriptor of a writer's arena, in which it is reader number `index`."""

    def __init__(self, fd: int, index: int) -> None:
        _watch_forks()
        self.fd = fd
        self._index = index
        self._pid = os.getpid()
        self._cached: dict[int, _Window] = {}  # mapping anew costs half as much as a copy
        self._to_copy: dict[int, int] = {}  # by size; a copy page by page costs several times more
        self._lock = threading.RLock()
        self._closed = False

    def get(self, offset: int, size: int) -> list[Any]:
        with self._lock:
            if self._closed:
                raise OSError("the shared memory is closed")
            window = self._cached.pop(offset, None) or self._map(offset, size)
            if (copies := self._to_copy.pop(size, 0)) > 1:
                self._to_copy[size] = copies - 1
        lease: Span = Span.from_address(window[1].address)
        lease.when_gone = finalizer(self._release, offset, window)
        _leased[self, offset] = size
        block = lease.view(size - PAGE)
        return unpack_copy(block) if copies or len(_leased) > MAX_LEASES else unpack(block)

    def close(self) -> None:
        """Views stay valid. Their flags stay set too, since later forks can no longer pin them."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._cached.clear()
                os.close(self.fd)

    def _map(self, offset: int, size: int) -> _Window:
        flags = map_range(self.fd, offset, PAGE, mmap.MAP_SHARED).view(PAGE)
        body = map_range(self.fd, offset + PAGE, size - PAGE, mmap.MAP_PRIVATE)
        libc().madvise(body.address, body.size, _MADV_POPULATE_READ)  # old kernels fault instead
        return flags, body

    def _release(self, offset: int, window: _Window) -> None:
        _leased.pop((self, offset), None)
        if os.getpid() != self._pid:
            return
        flags, body = window
        with self._lock:
            if self._closed:
                return
            try:
                # Its system calls also order our reads before the flag, on Arm too.
                written = _written_pages(body)
            finally:
                flags[self._index] = 0
            if written and 3 * written * PAGE > body.size:
                self._to_copy[body.size + PAGE] = _EAGER_COPIES
            elif written == 0:
                self._cached[offset] = window
                if len(self._cached) > _CACHED_MAPPINGS:
                    del self._cached[next(iter(self._cached))]


def _written_pages(body: Mapping) -> int | None:
    """Such a page is a private copy now, and would hide the next message. None if unknown."""
    size = body.size // PAGE * 8
    try:
        pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = os.pread(pagemap, size, body.address // PAGE * 8)
        finally:
            os.close(pagemap)
    except OSError:
        return None
    return len(entries[7::8].translate(None, _UNWRITTEN)) if len(entries) == size else None


class _Pins(threading.local):
    fds: tuple[int, ...] = ()


_pins = _Pins()
_kept: list[Mapping] = []


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_pin_leases, after_in_parent=_unpin, after_in_child=_keep_pins)


def _pin_leases() -> None:
    """Lock each leased range through a new descriptor, which only the child will keep."""
    import fcntl

    opened: dict[ArenaReader, int] = {}
    for (reader, offset), size in _leased.copy().items():
        with reader._lock:
            if not reader._closed:
                if reader not in opened:
                    opened[reader] = os.open(f"/proc/self/fd/{reader.fd}", os.O_RDONLY)
                    _pins.fds += (opened[reader],)
                fcntl.fcntl(opened[reader], fcntl.F_OFD_SETLK, range_lock(offset, size))


def _unpin() -> None:
    for fd in _pins.fds:
        os.close(fd)
    _pins.fds = ()


def _keep_pins() -> None:
    """A mapping keeps a descriptor's locks too, and survives a child that closes descriptors."""
    _kept.extend([map_range(fd, 0, PAGE, mmap.MAP_PRIVATE) for fd in _pins.fds])
    _unpin()
    _leased.clear()
