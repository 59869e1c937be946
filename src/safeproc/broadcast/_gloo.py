"""Connections over a group's CPU backend, from point-to-point messages of bytes.

gloo's wait ignores Ctrl-C and other peers' deaths, and a timeout in it breaks the group. It also
misses the death of the very peer if a message is half across. So a thread waits, and only for small
messages. A batch of large ones is known to be there when the signal behind it arrives.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import queue
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from .. import _private_torch as private
from ..codec import _unguarded as unguarded
from ._transport import MESSAGE_LIMIT, Buffers, Members, scatter
from ._wait import sleep_until

JOIN_BELOW = 64 << 10  # smaller buffers travel together, since a message costs more than a copy

# Users of one group keep apart by their tags. Point-to-point calls use the next two as well.
GROUP_TAG, HOSTS_TAG, POINT_TO_POINT_TAG = range(0x5AFE_0000, 0x5AFE_0003)
# These are added to a tag. gloo picks an interface by the remainder, which they keep, and both the
# order of messages and a hang-up hold only within one interface.
_DATA, _UNUSED = 840, 2 * 840

HEADER, SIGNAL, FAILURE, ROLL_CALL, _CLOSE = range(5)
_PREFIX = struct.Struct("II")  # a message's kind and size
FOREVER = datetime.timedelta(days=3650)


class Endpoint:
    """Sends to one peer and receives from it, and leaves the waiting to its user."""

    def __init__(self, members: Members, rank: int, tag: int) -> None:
        self.rank, self._tag = rank, tag
        self._backend = backend_of(members.group())
        self._sends: list[Any] = []  # each must outlive its message
        self._transfers: list[Any] = []  # of the users' own memory

    @property
    def in_transfer(self) -> bool:
        return bool(self._transfers)

    def send(self, message: bytes, kind: int = HEADER) -> None:
        self._sends.append(self._send_message(message, kind))

    def post(self) -> None:
        self.send(b"", SIGNAL)

    def flush(self, deadline: float | None) -> None:
        """The process may end next. This returns at once, since the peer has posted its receive."""
        for work in filter(None, self._sends):
            with contextlib.suppress(RuntimeError):
                if deadline is None:
                    work.wait()
                else:
                    work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 1)))
        self._sends.clear()

    def send_batches(
        self, batches: Iterable[Buffers], wait: Callable[[Any], None]
    ) -> Iterator[Buffers]:
        """Gives each batch once it is on its way, and ends when the peer has them all."""
        for number, batch in enumerate(batches):
            if not number:
                wait(self)  # for its receives, or a signal could overtake its batch
            for run in _runs(batch):
                block = run[0] if len(run) == 1 else bytearray().join(run)
                self._transfers.append((self._start("send", block, self._tag + _DATA), block))
            self.post()
            yield batch
        wait(self)
        self._finish_transfers(len(self._transfers))

    def receive_batches(
        self, batches: Iterable[Buffers], wait: Callable[[Any], None]
    ) -> Iterator[Buffers]:
        """Gives each batch once it is filled."""
        posted = []
        for batch in batches:
            runs = [
                (run[0] if len(run) == 1 else np.empty(sum(map(len, run)), np.uint8).data, run)
                for run in _runs(batch)
            ]
            for block, _ in runs:
                self._transfers.append((self._start("recv", block, self._tag + _DATA), block))
            posted.append((batch, runs))
        self.post()
        for batch, runs in posted:
            wait(self)
            self._finish_transfers(len(runs))
            if batch is posted[-1][0]:
                self.post()
            for block, run in runs:
                if len(run) > 1:
                    scatter(block, run)
            yield batch

    def hang_up(self) -> bool:
        """Close the connections to all peers, as gloo does when a wait times out.

        False if this one was closed already, and so could not be used for that.
        """
        if work := self._start("recv", bytearray(1), self._tag + _UNUSED):
            time_out(work)
        self._transfers.clear()
        return work is not None

    def _finish_transfers(self, count: int) -> None:
        for work, _ in self._transfers[:count]:
            work.wait(FOREVER)  # a signal has shown that it is done
        del self._transfers[:count]

    def _send_message(self, message: bytes, kind: int) -> Any:
        return self._start("send", with_prefix(message, kind), self._tag)

    def _start(self, operation: str, buffer: Any, tag: int) -> Any:
        """None if the connection is closed. Whoever waits on it next finds out why."""
        tensor = torch.frombuffer(unguarded(buffer), dtype=torch.uint8)
        try:
            return (backend := self._backend()) and getattr(backend, operation)(
                [tensor], self.rank, tag
            )
        except RuntimeError:
            return None


class Inbox:
    """Room for one message."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray(_PREFIX.size + MESSAGE_LIMIT))
        self.tensors = [torch.frombuffer(self._memory, dtype=torch.uint8)]

    def read(self) -> tuple[int, bytes]:
        kind, size = _PREFIX.unpack_from(self._memory)
        return kind, self._memory[_PREFIX.size : _PREFIX.size + size].tobytes()


class Listener(Protocol):
    """It is called in a connection's thread."""

    def on_message(self, connection: GlooConnection, kind: int, message: bytes) -> None: ...

    def on_loss(self, connection: GlooConnection) -> None: ...


class GlooConnection(Endpoint):
    """An endpoint with a thread that always listens, so news travels while the rank is busy."""

    def __init__(self, members: Members, rank: int, tag: int) -> None:
        super().__init__(members, rank, tag)
        self.ended: str | None = None  # why nothing more will arrive
        self.headers = 0  # how many have arrived
        self._group = members.group
        self._arrivals: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._taken = b""
        self._inbox = Inbox()
        self._receiving: Any = None
        self._notices: list[Any] = []  # sends that nobody waits for
        self._notices_ahead = 0  # of the last send
        self._notices_read = 0
        self._flusher: threading.Thread | None = None
        self._is_open = True
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def start(self, listener: Listener) -> None:
        thread = threading.Thread(None, self._listen, "safeproc-gloo", [listener], daemon=True)
        thread.start()
        self._thread = thread

    def take(self, block: bool, timeout: float | None = None) -> bool:
        if not block and self._arrivals.empty():
            return False
        try:
            message = self._arrivals.get(block, timeout)
        except queue.Empty:
            return False
        self._taken = message or b""
        return message is not None

    def read(self) -> bytes:
        return self._taken

    def wake(self) -> None:
        self._arrivals.put(None)

    def is_exhausted(self) -> bool:
        """A flush ends by itself, and a peer that has had our last message may well leave."""
        return self.ended is not None and self._arrivals.empty() and self._flusher is None

    def send(self, message: bytes, kind: int = HEADER) -> None:
        with self._lock:
            super().send(message, kind)
            self._notices_ahead = len(self._notices)

    def finish_sends(self, deadline: float | None, check: Callable[[Any, float], float]) -> None:
        """A notice may have used up the receive of a peer that is frozen. Then a thread waits."""
        if self._notices_ahead == self._notices_read:
            return self.flush(deadline)
        done = threading.Semaphore(0)

        def flush() -> None:
            self.flush(None)
            done.release()

        thread = threading.Thread(None, flush, "safeproc-gloo", daemon=True)
        thread.start()
        self._flusher = thread
        sleep_until(done.acquire, functools.partial(check, self), time.monotonic())
        thread.join()
        self._flusher, self._notices_read = None, self._notices_ahead
        return None

    def notify(self, kind: int, message: bytes) -> None:
        """Any thread may call this."""
        with self._lock:
            if self._is_open:
                self._is_open = kind != _CLOSE
                self._notices.append(self._send_message(message, kind))

    def _send_message(self, message: bytes, kind: int) -> Any:
        # A peer that has closed posts no more receives.
        return None if self.ended and kind != _CLOSE else super()._send_message(message, kind)

    def _listen(self, listener: Listener) -> None:
        try:
            self._post_receive()
            while True:
                self._receiving.wait(FOREVER)
                kind, message = self._inbox.read()
                if kind == _CLOSE:
                    self.notify(_CLOSE, b"")
                    self.ended = "it has left the group"
                    break
                try:
                    self._post_receive()  # first, so that the peer's next send need not wait
                finally:
                    if kind in (HEADER, SIGNAL):
                        self.headers += kind == HEADER
                        self._arrivals.put(message)
                    else:
                        listener.on_message(self, kind, message)
        except RuntimeError as error:
            self.ended = str(error)
        listener.on_loss(self)
        self.wake()

    def _post_receive(self) -> None:
        if (backend := self._backend()) is None:
            raise RuntimeError("the group has been destroyed")
        self._receiving = backend.recv(self._inbox.tensors, self.rank, self._tag)

    def begin_close(self) -> None:
        self.notify(_CLOSE, b"")

    def finish_close(self, deadline: float) -> None:
        """A thread that came back from gloo while Python shuts down would abort the process."""
        if self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join(max(deadline - time.monotonic(), 0) if self._backend() else 0)
            if self._thread.is_alive() and self._receiving is not None:
                time_out(self._receiving)
            self._thread.join(1)
            if self._flusher is not None:
                self._flusher.join(1)
        if (group := self._group()) is not None:
            # gloo's thread spins for ever on a message that one side has dropped.
            weakref.finalize(group, [self._sends, self._notices].clear).atexit = False
        self._backend, self._receiving = type(None), None


def with_prefix(message: bytes, kind: int = HEADER) -> bytearray:
    """gloo does not say how much of a receiver's room a message has filled."""
    return bytearray(_PREFIX.pack(kind, len(message))) + message


def backend_of(group: Any) -> Callable[[], Any]:
    """Straight to gloo, past torch's dispatcher. It must not keep the group itself alive."""
    if not (backends := private.backends_of(group)):
        return weakref.ref(group)
    backend = backends["cpu"]
    return lambda: backend


def time_out(work: Any) -> None:
    with contextlib.suppress(RuntimeError):
        work.wait(datetime.timedelta(milliseconds=1))


def _runs(batch: Buffers) -> Iterator[list[Any]]:
    """Each large buffer alone, and the small ones between them together."""
    for is_small, group in itertools.groupby(filter(len, batch), lambda b: len(b) < JOIN_BELOW):
        buffers = [*group]
        yield from [buffers] if is_small else ([buffer] for buffer in buffers)
