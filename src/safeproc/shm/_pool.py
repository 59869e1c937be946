"""Private memory for results. New memory costs several times a copy, so blocks are used again.

A block is free when nothing but the pool refers to it. That is asked at the moment of reuse, so no
finalizer, lock or fork hook has to run for a result to stay intact.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

from ..process import libc
from ._retention import Demand, cap, size_class, trim_later

POOL_FROM = 512 << 10  # below this, malloc keeps the memory just as well
MAX_BLOCKS = 64

_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23
_PREFAULT_FROM, _PREFAULT_STEP = 32 << 20, 8 << 20


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.keep_until = size, 0.0
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._references = sys.getrefcount(self._memory)
        with contextlib.suppress(OSError):
            self._memory.madvise(_MADV_HUGEPAGE)

    def take(self) -> memoryview | None:
        """The view comes first, so that of two threads that race, at most one finds it alone."""
        view = memoryview(self._memory)
        return view if sys.getrefcount(self._memory) == self._references + 1 else None


class _Pool:
    """A block that it forgets goes back to the system with the last result in it."""

    def __init__(self) -> None:
        self.blocks: dict[_Block, None] = {}
        self._demand = Demand()

    def take(self, wanted: int) -> memoryview:
        size = size_class(wanted)
        keep_until = self._demand.record(size, time.monotonic())
        for block in self.blocks.copy():
            if block.size == size and (view := block.take()) is not None:
                block.keep_until = keep_until
                return view
        fits = size <= (limit := cap())
        self._shrink(limit - size if fits else 0, MAX_BLOCKS - 1)
        block = _Block(size)
        block.keep_until, view = keep_until, block.take()
        assert view is not None
        if wanted >= _PREFAULT_FROM:
            with contextlib.suppress(RuntimeError):  # with no thread, the writes make the pages
                threading.Thread(None, _prefault, "safeproc-pages", [view[:wanted]]).start()
        if fits:
            self.blocks[block] = None
            trim_later(self)
        return view

    def trim(self, now: float) -> None:
        for block in self.blocks.copy():
            if block.keep_until <= now:
                self.blocks.pop(block, None)
        if self.blocks:
            self._shrink(cap(), MAX_BLOCKS)

    def is_empty(self) -> bool:
        return not self.blocks

    def _shrink(self, room: int, count: int) -> None:
        """Keep the blocks that are wanted longest."""
        ranked = sorted(self.blocks.copy(), key=lambda block: -block.keep_until)
        for place, block in enumerate(ranked):
            room -= block.size
            if room < 0 or place >= count:
                self.blocks.pop(block, None)


_pool = _Pool()


def _prefault(view: memoryview) -> None:
    """Make a new block's pages from its end, while its user fills it from the start.

    New pages cost far more than the copy, and a second core halves that. No byte is changed.
    """
    base = ctypes.addressof(ctypes.c_char.from_buffer(view))
    for start in reversed(range(0, len(view), _PREFAULT_STEP)):
        size = ctypes.c_size_t(min(_PREFAULT_STEP, len(view) - start))
        # Through libc, since mmap's own method keeps the GIL.
        if libc().madvise(ctypes.c_void_p(base + start), size, _MADV_POPULATE_WRITE):
            return


def allocate(sizes: Sequence[int]) -> list[memoryview]:
    """Writable buffers of these sizes, not cleared, which nothing else refers to."""
    total = sum(sizes) + 64 * len(sizes)
    block = _pool.take(total) if total >= POOL_FROM else np.empty(total, np.uint8).data
    return carve(block, sizes)


def carve(block: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    """Each buffer starts on a boundary of 64 bytes, where it is copied fastest."""
    buffers, start = [], 0
    for size in sizes:
        buffers.append(block[start : start + size])
        start += (size + 63) & -64
    return buffers


def populate(memory: mmap.mmap, start: int, size: int) -> None:
    """Make shared pages ahead of a write, so that a lack of them is an OSError and not SIGBUS."""
    try:
        skew = start % mmap.PAGESIZE
        memory.madvise(_MADV_POPULATE_WRITE, start - skew, size + skew)
    except OSError as error:
        if error.errno != errno.EINVAL:  # before Linux 5.14, each write makes its own page
            raise
