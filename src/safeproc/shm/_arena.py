"""The writer's side of large messages: a pool of segments in one sparse memory file.

Readers open the file once, so a message is just an offset and a size, and it stays readable after
the writer has gone. A segment starts with a page of flags, one for each reader. The writer sets
them, and each reader clears its own when its last view of the segment has died.
"""

from __future__ import annotations

import dataclasses
import mmap
import os
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ._layout import copy, pack_into
from ._mapping import PAGE, libc, map_range, range_lock

IDLE_SECONDS = 1.5  # a free segment goes back to the system after one to two of these
MAX_READERS = 1024

_TWO_THREADS_FROM = 8 << 20
_NO_READER = bytes(MAX_READERS)
_PUNCH_HOLE = 0x03  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


@dataclasses.dataclass(eq=False)
class _Segment:
    offset: int
    size: int
    memory: memoryview
    recently_used: bool = True
    helper: threading.Thread | None = None  # which may go on copying after Ctrl-C

    def fill_in_two_threads(self, frames: Sequence[Any]) -> None:
        """One core cannot use all of the memory's bandwidth."""
        large: list[tuple[memoryview, memoryview]] = []
        pack_into(self.memory[PAGE:], frames, lambda a, b: large.append((a, memoryview(b))))

        def copy_halves(second: bool, keeps_sources_alive: object) -> None:
            for target, source in large:
                half = slice(len(source) // 2, None) if second else slice(len(source) // 2)
                copy(target[half], source[half])

        self.helper = threading.Thread(None, copy_halves, "safeproc-copy", (True, frames))
        self.helper.start()
        copy_halves(False, frames)
        self.helper.join()
        self.helper = None


class Arena:
    """Owns `fd` from `start` on. Offsets are never reused, so readers can cache their mappings."""

    def __init__(self, fd: int, start: int = 0) -> None:
        self.fd = fd
        self._pid = os.getpid()
        self._end = start
        self._segments: list[_Segment] = []
        self._lock = threading.RLock()  # the garbage collector may close it from within
        self._closed = threading.Event()
        self._trimmer: threading.Thread | None = None

    def put(self, frames: Sequence[Any], size: int, readers: Iterable[int]) -> tuple[int, int]:
        """Copy the frames, of packed size `size`, for `readers`. OSError if there is no room."""
        size += PAGE
        with self._lock:
            for segment in self._segments:
                if size <= segment.size <= 2 * size and self._is_free(segment):
                    break
            else:
                segment = self._allocate(size)
            segment.recently_used = True
            if size >= _TWO_THREADS_FROM and len(os.sched_getaffinity(0)) > 1:
                segment.fill_in_two_threads(frames)
            else:
                pack_into(segment.memory[PAGE:], frames)
            for reader in readers:
                segment.memory[reader] = 1
            return segment.offset, segment.size

    def close(self) -> None:
        """Segments that are still in use stay, and go with the last mapping of the file."""
        if os.getpid() != self._pid:
            return  # a fork's picture of the pool is stale, and the memory is still its parent's
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._give_back(self._segments)
            self._segments = []
            os.close(self.fd)

    def _is_free(self, segment: _Segment) -> bool:
        import fcntl

        if segment.memory[:MAX_READERS].tobytes() != _NO_READER:
            return False
        if segment.helper is not None and segment.helper in threading.enumerate():
            return False
        # A reader's forks have views too. They hold a lock on the range while they live.
        query = range_lock(segment.offset, segment.size, exclusive=True)
        (holder,) = struct.unpack_from("h", fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, query))
        return bool(holder == fcntl.F_UNLCK)

    def _allocate(self, size: int) -> _Segment:
        if self._closed.is_set():
            raise OSError("the shared memory is closed")
        self._give_back([segment for segment in self._segments if segment.size < size])
        grain = max(PAGE, 1 << size.bit_length() - 7)  # so that a slightly larger message fits
        size = -(-size // grain) * grain
        offset = self._end
        try:
            os.posix_fallocate(self.fd, offset, size)  # an error now, and not SIGBUS later
            mapping = map_range(self.fd, offset, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except BaseException:
            libc().fallocate(self.fd, _PUNCH_HOLE, offset, size)
            raise
        self._end += size
        segment = _Segment(offset, size, mapping.view(size))
        self._segments.append(segment)
        if self._trimmer is None:
            self._trimmer = threading.Thread(target=self._trim, name="safeproc-pool", daemon=True)
            self._trimmer.start()
        return segment

    def _give_back(self, candidates: Iterable[_Segment]) -> None:
        for segment in list(filter(self._is_free, candidates)):
            self._segments.remove(segment)
            del segment.memory
            libc().fallocate(self.fd, _PUNCH_HOLE, segment.offset, segment.size)

    def _trim(self) -> None:
        while not self._closed.wait(IDLE_SECONDS):
            with self._lock:
                self._give_back([s for s in self._segments if not s.recently_used])
                for segment in self._segments:
                    segment.recently_used = False
                if not self._segments:
                    self._trimmer = None
                    return
