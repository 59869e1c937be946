"""Messages that wait in shared memory for readers that may be busy.

A segment of the writer's memory file holds one message, behind a flag. The writer sets the flag,
and the end of the segment's lease clears it. Only then is the segment used again. A message stays
readable after its writer has gone.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from ..process import Descriptor, when_gone
from ._copy import copy_all
from ._pool import allocate, carve, populate
from ._retention import Demand, size_class, trim_later

_HEADER = 64  # bytes, of which the first is the flag
_LOCK_SECONDS = 1.0
_READ_LIMIT = 1 << 30  # one system call reads less than 2 GiB
_SCAN_BYTES = 16 << 10  # are written for each unread segment between two scans of them all


class Segment(msgspec.Struct):
    offset: int
    sizes: list[int]  # of the frames


class Arena:
    """The writer's side. It owns `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._file: Descriptor | None = Descriptor(fd)
        self._pid = os.getpid()
        self._memory = memoryview(b"")
        self._size = 0  # of the file
        self._unread: dict[int, int] = {}  # the ends of segments, by their offsets
        self._gaps: list[list[Any]] = []
        self._bytes_until_scan = 0
        self._demand = Demand()
        self._lock = threading.Lock()

    def put(self, frames: Sequence[Any]) -> Segment:
        """Copy the frames in. OSError if there is no room, or no turn."""
        sizes = [*map(len, frames)]
        size = _HEADER + _padded(sizes)
        with self._turn(_LOCK_SECONDS):
            offset = self._reserve(size)
            memory = self._memory
            memory[offset] = 1
            # Entered first, so that a copy that was interrupted retires the segment for good.
            self._unread[offset] = offset + size
        copy_all(_views(memory, segment := Segment(offset, sizes)), frames)
        return segment

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[None]:
        """The wait has a limit, since the holder may be waiting below a signal handler."""
        file, taken = self._file, list[bool]()
        try:
            # In one step, or an interrupt could come between taking the lock and knowing it.
            taken += map(self._lock.acquire, (True,), (seconds,))
            if file is None or True not in taken:
                raise OSError("the shared memory is closed or busy")
            yield
        finally:
            if True in taken:
                self._lock.release()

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
            if not self._memory[offset]:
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
        if os.getpid() != self._pid:
            return
        with contextlib.suppress(OSError), self._turn(0):
            if (wanted := self._demand.largest(now)) < self._size:
                self._scan()
                if (size := max(wanted, self._gaps[-1][0])) < self._size:
                    self._size = size
                    os.ftruncate(self.fd, size)

    def is_empty(self) -> bool:
        return self._file is None or not self._size or os.getpid() != self._pid

    def close(self) -> None:
        """Unread messages stay, and go with the last descriptor of the file."""
        self.trim(math.inf)
        with contextlib.suppress(OSError), self._turn(_LOCK_SECONDS):
            self._file, self._memory = None, memoryview(b"")
        self._file = None


class ArenaReader:
    """Owns `fd`, a descriptor of a writer's arena, until the last reference to this is gone."""

    def __init__(self, fd: int) -> None:
        self.fd, self._file, self._pid = fd, Descriptor(fd), os.getpid()
        self._memory = memoryview(b"")

    def get(self, segment: Segment) -> list[Any]:
        """The frames, in memory of the caller's own."""
        start = segment.offset + _HEADER
        end, memory = start + _padded(segment.sizes), self._memory
        frames = allocate(segment.sizes)
        if end > len(memory):
            with contextlib.suppress(OSError):  # a mapping takes a descriptor
                self._memory = memory = memoryview(mmap.mmap(self.fd, end, prot=mmap.PROT_READ))
        if end <= len(memory):
            copy_all(frames, _views(memory, segment))
            return frames
        for frame in frames:
            for at in range(0, len(frame), _READ_LIMIT):
                os.preadv(self.fd, [frame[at : at + _READ_LIMIT]], start + at)
            start += _padded([len(frame)])
        return frames

    def release_after(self, lease: Lease, segment: Segment) -> None:
        # A fork's copy of a lease is still its parent's, so the process is checked at the release.
        is_ours = map(self._pid.__eq__, itertools.starmap(os.getpid, [()]))
        flags = itertools.compress([(self.fd, b"\0", segment.offset)], is_ours)
        # A system call, so that the reads come before the flag on every processor.
        when_gone(lease, itertools.starmap(os.pwrite, flags), keep=self)


class Lease:
    """The segment is used again once this is gone. Each has one, in one process."""

    def __init__(self, reader: ArenaReader, segment: Segment) -> None:
        self._reader, self._segment = reader, segment
        reader.release_after(self, segment)

    def frames(self) -> list[Any]:
        return self._reader.get(self._segment)


def _padded(sizes: Iterable[int]) -> int:
    return sum((size + 63) & -64 for size in sizes)


def _views(memory: memoryview, segment: Segment) -> list[memoryview]:
    return carve(memory[segment.offset + _HEADER :], segment.sizes)
