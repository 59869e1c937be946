"""multiprocessing's pipes and queues, with a socket beside each pipe for tensors' descriptors."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from multiprocessing import connection, queues, reduction
from typing import Any

from .._private_cpython import replace_pipe
from ..process import Descriptor, receive_descriptors, send_descriptors
from ._attachments import Attachments, expect

_HAS_DESCRIPTORS = b"\0safeproc: descriptors are waiting\0"  # pickle ignores what follows its end
_TOKEN_SIZE = 8  # it ties the descriptors to their message


class _Outgoing(threading.local):
    """A queue pickles a message and then sends it, in one thread, and has no hook between."""

    attachments: Attachments | None = None


_outgoing = _Outgoing()


def _dumps(obj: Any) -> memoryview:
    pickled = (attachments := Attachments(os.urandom(_TOKEN_SIZE))).dumps(obj)
    _outgoing.attachments = attachments
    return pickled


class Connection(connection.Connection):
    def __init__(self, fd: int, side: int, readable: bool, writable: bool) -> None:
        super().__init__(fd, readable, writable)
        self._side: Descriptor | None = Descriptor(side)

    def __reduce__(self) -> Any:
        with self._side_socket() as side:
            fds = map(reduction.DupFd, (self.fileno(), side.fileno()))
            return _rebuild, (*fds, self.readable, self.writable)

    def close(self) -> None:
        super().close()
        self._side = None

    def send(self, obj: Any) -> None:
        self.send_bytes(_dumps(obj))

    def recv(self) -> Any:
        return pickle.loads(self.recv_bytes())

    def send_bytes(self, buf: Any, offset: int = 0, size: int | None = None) -> None:
        attachments, _outgoing.attachments = _outgoing.attachments, None
        if attachments and attachments.fds and self.writable:
            with self._side_socket() as side:
                send_descriptors(side, attachments.fds)
            buf = b"".join([buf, attachments.token, _HAS_DESCRIPTORS])
        super().send_bytes(buf, offset, size)

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        message = super().recv_bytes(maxlength)
        if message.endswith(_HAS_DESCRIPTORS):
            with self._side_socket() as side:
                end = -len(_HAS_DESCRIPTORS)
                expect(receive_descriptors(side), message[end - _TOKEN_SIZE : end])
        return message

    @contextlib.contextmanager
    def _side_socket(self) -> Iterator[socket.socket]:
        """A socket object that was kept would warn where a plain connection closes in silence."""
        if (descriptor := self._side) is None:
            raise OSError("handle is closed")
        side = socket.socket(fileno=descriptor.fd)
        try:
            side.setblocking(True)  # whatever socket.setdefaulttimeout says
            yield side
        finally:
            side.detach()


def _rebuild(fd: Any, side: Any, readable: bool, writable: bool) -> Connection:
    return Connection(fd.detach(), side.detach(), readable, writable)


def pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    first, second = connection.Pipe(duplex)
    left, right = socket.socketpair()
    with first, second, left, right:
        return (
            Connection(os.dup(first.fileno()), left.detach(), True, duplex),
            Connection(os.dup(second.fileno()), right.detach(), duplex, True),
        )


class _Message:
    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def __reduce__(self) -> Any:
        return pickle.loads, (bytes(_dumps(self._obj)),)


class _CarriesTensors:
    def __init__(self, *args: Any, ctx: Any) -> None:
        super().__init__(*args, ctx=ctx)  # type: ignore[call-arg]
        replace_pipe(self, *pipe(duplex=False))

    def put(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        super().put(_Message(obj), *args, **kwargs)  # type: ignore[misc]


class Queue(_CarriesTensors, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(_CarriesTensors, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(_CarriesTensors, queues.SimpleQueue):  # type: ignore[type-arg]
    pass
