"""Messages that wait in shared memory for readers that may be busy.

A segment of the writer's memory file holds one message, behind a flag for each reader. The writer
sets the flags, and a reader clears its own once it has copied the message out. Only then is the
segment used again. A message stays readable after its writer has gone.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ._copy import copy_all
from ._pool import allocate, carve, populate
from ._retention import Demand, size_class, trim_later

MAX_READERS = 1024

_NO_READER = bytes(MAX_READERS)
_READ_LIMIT = 1 << 30  # one system call reads less than 2 GiB
_SCAN_BYTES = 16 << 10  # are written for each unread segment between two scans of them all


class Segment(msgspec.Struct):
    offset: int
    sizes: list[int]  # of the frames


class Arena:
    """The writer's side. It owns `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._pid = os.getpid()
        self._memory = memoryview(b"")
        self._size = 0  # of the file
        self._unread: dict[int, int] = {}  # the ends of segments, by their offsets
        self._gaps: list[list[Any]] = []
        self._bytes_until_scan = 0
        self._demand = Demand()
        self._lock = threading.Lock()
        self._closed = False

    def put(self, frames: Sequence[Any], readers: Iterable[int]) -> Segment:
        """Copy the frames in for `readers`. OSError if there is no room."""
        sizes = [*map(len, frames)]
        size = MAX_READERS + _padded(sizes)
        flags = bytearray(MAX_READERS)
        for reader in readers:
            flags[reader] = 1
        with self._lock:
            if self._closed:
                raise OSError("the shared memory is closed")
            offset = self._reserve(size)
            self._memory[offset : offset + MAX_READERS] = flags
            # Entered first, so that a copy that was interrupted retires the segment for good.
            self._unread[offset] = offset + size
            copy_all(_views(self._memory, segment := Segment(offset, sizes)), frames)
        return segment

    def _reserve(self, size: int) -> int:
        """The lowest place that fits, so that the end of the file is the first to be idle."""
        if self._bytes_until_scan <= 0:
            self._scan()
        self._bytes_until_scan -= size
        gap = next(gap for gap in self._gaps if gap[1] - gap[0] >= size)
        offset, end = gap[0], gap[0] + size
        if end > self._size:
            self._grow(end)
        self._demand.record(size_class(end), time.monotonic())
        gap[0] = end
        return int(offset)

    def _scan(self) -> None:
        gaps: list[list[Any]] = []
        start = 0
        for offset, end in sorted(self._unread.items()):
            if self._memory[offset : offset + MAX_READERS].tobytes() == _NO_READER:
                del self._unread[offset]
                continue
            if start < offset:
                gaps.append([start, offset])
            start = end
        self._gaps = [*gaps, [start, math.inf]]
        self._bytes_until_scan = _SCAN_BYTES * len(self._unread)

    def _grow(self, size: int) -> None:
        try:
            os.posix_fallocate(self.fd, self._size, size - self._size)
            if size > len(self._memory):
                self._memory = memoryview(mmap.mmap(self.fd, size))
            populate(self._memory.obj, self._size, size - self._size)  # type: ignore[arg-type]
        except BaseException:
            os.ftruncate(self.fd, self._size)
            raise
        self._size = size
        trim_later(self)

    def trim(self, now: float) -> None:
        """Cuts the file short, which frees memory also where a hole cannot be punched."""
        if os.getpid() != self._pid or self._lock.locked():  # a signal handler must not wait
            return
        with self._lock, contextlib.suppress(OSError):
            if not self._closed and (wanted := self._demand.largest(now)) < self._size:
                self._scan()
                if (size := max(wanted, self._gaps[-1][0])) < self._size:
                    self._size = size
                    os.ftruncate(self.fd, size)

    def is_empty(self) -> bool:
        return self._closed or not self._size or os.getpid() != self._pid

    def close(self) -> None:
        """Unread messages stay, and go with the last descriptor of the file."""
        if os.getpid() != self._pid:
            return  # the memory is still the parent's
        self.trim(math.inf)
        with self._lock:
            if not self._closed:
                self._closed, self._memory = True, memoryview(b"")
                os.close(self.fd)


class ArenaReader:
    """Owns `fd`, a descriptor of a writer's arena, in which it is reader number `index`."""

    def __init__(self, fd: int, index: int) -> None:
        self.fd = fd
        self._index = index
        self._memory = memoryview(b"")
        self._lock = threading.RLock()
        self._closed = False

    def get(self, segment: Segment) -> list[Any]:
        """The frames, in memory of the caller's own. A segment can be read only once."""
        start = segment.offset + MAX_READERS
        end = start + _padded(segment.sizes)
        with self._lock:
            if self._closed:
                raise OSError("the shared memory is closed")
            frames = allocate(segment.sizes)
            if end > len(self._memory):
                with contextlib.suppress(OSError):  # a mapping takes a descriptor
                    self._memory = memoryview(mmap.mmap(self.fd, end, prot=mmap.PROT_READ))
            if end <= len(self._memory):
                copy_all(frames, _views(self._memory, segment))
            else:
                for frame in frames:
                    for at in range(0, len(frame), _READ_LIMIT):
                        os.preadv(self.fd, [frame[at : at + _READ_LIMIT]], start + at)
                    start += _padded([len(frame)])
            if not self._closed:  # by a signal handler
                # A system call, so that the reads come before the flag on every processor.
                os.pwrite(self.fd, b"\0", segment.offset + self._index)
        return frames

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed, self._memory = True, memoryview(b"")
                os.close(self.fd)


def _padded(sizes: Iterable[int]) -> int:
    return sum((size + 63) & -64 for size in sizes)


def _views(memory: memoryview, segment: Segment) -> list[memoryview]:
    return carve(memory[segment.offset + MAX_READERS :], segment.sizes)
