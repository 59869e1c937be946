"""The ZMQ sockets and shared memory between an owner and its local ranks."""

from __future__ import annotations

import os
import socket
import tempfile
import time
from collections.abc import Iterable, Sequence
from typing import Any

import zmq

from ..process._system import libc
from ..shm import Arena, ArenaReader, Segment

INLINE_LIMIT = 32 << 10

_AWAKE_SECONDS = 150e-6


def private_endpoint() -> tuple[int, int]:
    """A listening socket, and the only handle through which anybody can connect to it.

    Its file is removed at once, so there is nothing to find, and nothing to leave behind.
    """
    with (
        tempfile.TemporaryDirectory(prefix="safeproc-") as path,
        socket.socket(socket.AF_UNIX) as s,
    ):
        folder = os.open(path, os.O_PATH)
        try:
            s.bind(f"/proc/self/fd/{folder}/socket")  # `path` may be too long for an address
            s.listen(socket.SOMAXCONN)
            handle = os.open("socket", os.O_PATH, dir_fd=folder)
        finally:
            os.close(folder)
        return s.detach(), handle


def receiver(context: zmq.Context[Any], listener: int) -> zmq.Socket[bytes]:
    """Takes over `listener`."""
    pull: zmq.Socket[bytes] = context.socket(zmq.PULL)
    pull.rcvhwm, pull.linger, pull.use_fd = 0, 0, listener
    pull.bind(f"ipc://safeproc-{listener}")  # only a label
    return pull


def sender(context: zmq.Context[Any], handle: int) -> zmq.Socket[bytes]:
    push: zmq.Socket[bytes] = context.socket(zmq.PUSH)
    push.sndhwm, push.linger = 0, 0
    push.connect(f"ipc:///proc/self/fd/{handle}")
    return push


def to_body(frames: Sequence[Any], arena: Arena, readers: Iterable[int]) -> Any:
    if len(frames) == 1 and len(frames[0]) <= INLINE_LIMIT:
        return frames[0]
    if sum(map(len, frames)) > INLINE_LIMIT:
        try:
            return arena.put(frames, readers)
        except OSError:
            pass  # no room, so the socket carries it
    return list(frames)


def from_body(body: Any, arena: ArenaReader) -> Sequence[Any]:
    if type(body) is bytes:
        return (body,)
    return arena.get(body) if type(body) is Segment else body


# pyzmq's Python wrappers cost as much as the rest of a small call's code.
send = zmq.backend.Socket.send
_receive, _option, _EVENTS = zmq.backend.Socket.recv, zmq.backend.Socket.get, int(zmq.EVENTS)


def receive(lane: zmq.Socket[bytes], flags: int = 0) -> bytes:
    """Stays awake for a moment first, since waking up takes a third of a small call's time."""
    if not flags:
        until, give_way = time.monotonic() + _AWAKE_SECONDS, libc().sched_yield
        while not _option(lane, _EVENTS) and time.monotonic() < until:
            give_way()
    return _receive(lane, flags)
