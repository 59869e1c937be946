"""Large payloads among the ranks of a host: one writer, any readers, and a ring between them.

The writer copies a chunk in while the readers copy the one before out, so the two copies take about
the time of one. A chunk is written again only when every reader has signalled that it has its copy.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..shm import Demand, populate, trim_later
from ._packed import Packed
from ._transport import Buffers

# Between cores that share no cache, a line that a reader still has cached is slow to write. So the
# ring is large, and a payload starts where the last one ended. That is three times faster there.
RING_SIZE = 12 << 20
_ROTATE_FROM = 256 << 10

Wait = Callable[[Any], None]  # for a connection's next signal


class Ring:
    """`RING_SIZE` bytes of `mapping` from `start` on, whose pages are made on demand."""

    def __init__(self, mapping: mmap.mmap, start: int, cursor: memoryview) -> None:
        self._mapping, self._start = mapping, start
        self._cursor = cursor  # a shared word: where the current payload begins
        self._next = 0
        self._memory = memoryview(mapping)[start : start + RING_SIZE]
        self._made = 0  # bytes
        self._demand, self._keep_until = Demand(), 0.0
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._writing = False

    def write(
        self, batches: Iterable[Buffers], size: int, chunk: int, readers: Sequence[Any], wait: Wait
    ) -> Iterator[Buffers]:
        """Gives each batch once it is in the ring, and ends when the readers have them all."""
        with self._lock:
            self._writing = True  # for good after an error, since a reader may still be reading
        if self._made < RING_SIZE:
            self._make_room(size)
        memory, unread = self._memory, 0
        at = end = self._cursor[0] = self._next & -chunk if self._made == RING_SIZE else 0
        for batch in batches:
            for buffer in batch:
                if not (is_packed := type(buffer) is Packed):
                    buffer = memoryview(buffer)
                while rest := len(buffer):
                    if at == end:
                        if unread * chunk == RING_SIZE:
                            for reader in readers:
                                wait(reader)
                        else:
                            unread += 1
                        at %= RING_SIZE
                        end = at + chunk
                    count = rest if rest < end - at else end - at
                    if is_packed:
                        buffer[:count].write_to(memory[at : at + count])
                    else:
                        memory[at : at + count] = buffer[:count]
                    buffer, at = buffer[count:], (at + count + 63) & -64
                    if at == end:
                        for reader in readers:
                            reader.post()
            yield batch
        for reader in readers if at != end else ():
            reader.post()
        for reader in [*readers] * unread:
            wait(reader)
        self._next = end % RING_SIZE
        self._keep_until, self._writing = self._demand.record(0, time.monotonic()), False

    def _make_room(self, size: int) -> None:
        """A first payload, or a short one, pays only for its own pages."""
        wanted = RING_SIZE if self._made and size >= _ROTATE_FROM else min(size, RING_SIZE)
        if wanted > self._made:
            populate(self._mapping, self._start, wanted)
            self._made = wanted
            trim_later(self)

    def read(
        self, batches: Iterable[Buffers], chunk: int, writer: Any, wait: Wait
    ) -> Iterator[Buffers]:
        """Gives each batch once it is filled."""
        memory = self._memory
        at = end = 0
        for batch in batches:
            for buffer in batch:
                while rest := len(buffer):
                    if at == end:
                        wait(writer)
                        at = end % RING_SIZE if end else self._cursor[0]
                        end = at + chunk
                    count = rest if rest < end - at else end - at
                    buffer[:count] = memory[at : at + count]
                    buffer, at = buffer[count:], (at + count + 63) & -64
                    if at == end:
                        writer.post()
            yield batch
        if at != end:
            writer.post()

    def trim(self, now: float) -> None:
        if self.is_empty() or self._lock.locked():  # a signal handler must not wait
            return
        with self._lock:
            if not self._writing and self._keep_until <= now:
                self._made = 0
                with contextlib.suppress(OSError):  # where no hole can be punched, the ring stays
                    self._mapping.madvise(mmap.MADV_REMOVE, self._start, RING_SIZE)

    def is_empty(self) -> bool:
        return not self._made or os.getpid() != self._pid  # a fork's ring is still its parent's


def chunk_size(size: int) -> int:
    """Even a short payload has several chunks. Each size divides a batch and the ring."""
    if size < 1 << 20:
        return 128 << 10
    return 256 << 10 if size < 4 << 20 else 512 << 10 if size < 32 << 20 else 2 << 20
