"""The driver's connections to one generation of ranks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from select import EPOLLIN, EPOLLOUT

from ..shm import ArenaReader, Lease, Segment
from ._connection import Reader, Writer, to_buffers
from ._loop import EventLoop
from ._protocol import Command, Reply


class Generation:
    """Commands wait here until their rank is connected. After `end`, nothing more is reported."""

    def __init__(
        self,
        loop: EventLoop,
        world_size: int,
        on_reply: Callable[[int, Reply], None],
        on_lost: Callable[[int], None],
    ) -> None:
        self._loop, self._on_reply, self._on_lost = loop, on_reply, on_lost
        self._writers = [Writer() for _ in range(world_size)]
        self._readers: dict[int, tuple[Reader[Reply], ArenaReader | None]] = {}
        self._lost: set[int] = set()
        self.ended = False

    # For the runtime, on any thread.

    def connected(self, rank: int, read_fd: int, write_fd: int, arena: ArenaReader | None) -> None:
        self._loop.post(self._connect, rank, read_fd, write_fd, arena)

    def lost(self, rank: int) -> None:
        self._loop.post(self._lose, rank)

    def lost_when(self, rank: int, fd: int, has_ended: Callable[[], bool]) -> None:
        def check() -> None:
            if has_ended():
                self._loop.unwatch(fd, EPOLLIN)
                self._lose(rank)

        def watch() -> None:
            if not self.ended:
                self._loop.watch(fd, EPOLLIN, check)

        self._loop.post(watch)

    # For the driver's thread.

    def send(self, ranks: Sequence[int], command: Command) -> None:
        buffers = to_buffers((command,))
        for rank in ranks:
            if not (writer := self._writers[rank]).write(buffers):
                self._flush_later(writer)

    def read(self, rank: int) -> None:
        if rank not in self._readers:
            return
        reader, arena = self._readers[rank]
        for reply in reader.read():
            if arena is not None and type(reply.body) is Segment:
                reply.body = Lease(arena, reply.body)  # type: ignore[assignment]
            if not self.ended:
                self._on_reply(rank, reply)
        if reader.ended and not self.ended:
            self._loop.unwatch(reader.fd, EPOLLIN)
            self._lose(rank)

    def end(self) -> None:
        self.ended = True
        self._loop.unwatch_all()
        self._readers.clear()
        self._writers.clear()

    def _connect(self, rank: int, read_fd: int, write_fd: int, arena: ArenaReader | None) -> None:
        if self.ended:
            return
        for fd in (read_fd, write_fd):
            os.set_blocking(fd, False)
        self._readers[rank] = Reader(read_fd, Reply), arena
        self._loop.watch(read_fd, EPOLLIN, functools.partial(self.read, rank))
        writer = self._writers[rank]
        writer.fd = write_fd
        if not writer.flush():
            self._flush_later(writer)

    def _flush_later(self, writer: Writer) -> None:
        fd = writer.fd
        assert fd is not None

        def flush() -> None:
            if writer.flush():
                self._loop.unwatch(fd, EPOLLOUT)

        self._loop.watch(fd, EPOLLOUT, flush)

    def _lose(self, rank: int) -> None:
        if not self.ended and rank not in self._lost:
            self._lost.add(rank)
            self._on_lost(rank)
