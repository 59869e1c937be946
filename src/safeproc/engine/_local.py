"""A crew of processes on this machine."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import zmq

from ..process._child import Child, describe_exit
from ..process._keeper import is_stopped
from ..process._stacks import StackFile
from ..process._start import start
from ..process._system import memory_file
from ..shm import Arena, ArenaReader, empty_pool
from . import _link, _rank
from ._interrupts import send_to_all
from ._output import STREAMS, Relay, log_levels
from ._protocol import Answer, Death, Patience, Plan, Reply, Request

_DIRECT_WAIT_MILLISECONDS = 20
_TERM_SECONDS = 1.0
_REPLIES_PER_POLL = 256


class LocalCrew:
    def __init__(self, plan: Plan, method: str, recipe: Any = None) -> None:
        self._children: list[Child] = []
        self._stack_files: list[StackFile] = []
        self._closing = threading.RLock()  # any thread may ask for stacks meanwhile
        self._arenas: list[ArenaReader] = []
        self._decode = msgspec.msgpack.Decoder(Reply).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._resources = contextlib.ExitStack()
        try:
            with contextlib.ExitStack() as theirs:
                self._start(plan, method, recipe, theirs)
        except BaseException:
            self.close()
            raise

    def _start(self, plan: Plan, method: str, recipe: Any, theirs: contextlib.ExitStack) -> None:
        def ours(resource: Any) -> Any:
            self._resources.callback(resource.close)
            return resource

        def until(stack: contextlib.ExitStack, fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        self._resources.callback(empty_pool)
        self._arena = ours(Arena(memory_file("requests")))
        store = until(theirs, memory_file("store"))
        lanes = [[until(theirs, fd) for fd in _link.private_endpoint()] for _ in range(2)]
        handles, pipes = [], []
        for rank in range(plan.world_size):
            listener, handle = _link.private_endpoint()
            until(theirs, listener)
            handles.append(until(self._resources, handle))
            self._arenas.append(ours(ArenaReader(memory_file("replies"), 0)))
            self._stack_files.append(ours(StackFile()))
            readers, writers = zip(
                *([until(theirs, fd) for fd in os.pipe()] for _ in STREAMS), strict=True
            )
            pipes.append(readers)
            shared = self._arena.fd, self._arenas[rank].fd, store, self._stack_files[rank].fd
            fds = _rank.Descriptors(listener, lanes[0][1], lanes[1][1], *shared, *writers)
            main = _rank.Rank(rank, plan, log_levels(), recipe)
            self._children.append(start(method, main, fds, preload=_rank.__name__))

        # Threads only now, after the last fork.
        ours(Relay([list(map(os.dup, readers)) for readers in pipes]))
        context = zmq.Context()
        self._resources.callback(context.destroy)
        self._direct, self._replies = (_link.receiver(context, os.dup(lane[0])) for lane in lanes)
        self._direct.rcvtimeo = _DIRECT_WAIT_MILLISECONDS
        self._requests = [_link.sender(context, handle) for handle in handles]
        self._woken, self._waker = map(ours, socket.socketpair())
        self._waker.setblocking(False)
        self._watched = {child.fileno(): rank for rank, child in enumerate(self._children)}
        self._poller = zmq.Poller()
        for source in (self._replies, self._woken.fileno(), *self._watched):
            self._poller.register(source, zmq.POLLIN)

    @property
    def pids(self) -> list[int | None]:
        return [child.pid for child in self._children]

    def send(self, ranks: Sequence[int], request: Request, frames: Sequence[Any]) -> None:
        request.body = _link.to_body(frames, self._arena, ranks)
        message = self._encode(request)
        send_to_all(lambda rank: _link.send(self._requests[rank], message), ranks)

    def receive_direct(self, wait: bool = True) -> Answer | None:
        return self._receive(self._direct, 0 if wait else zmq.DONTWAIT)

    def _receive(self, lane: zmq.Socket[bytes], flags: int) -> Answer | None:
        try:
            reply = self._decode(_link.receive(lane, flags))
            return reply, _link.from_body(reply.body, self._arenas[reply.rank])
        except zmq.ZMQError:  # there is none, or a signal handler has closed the crew
            return None

    def poll(self, timeout: float) -> Iterator[Answer | Death]:
        ready = dict(self._poller.poll(int(timeout * 1000) + 1))
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        for _ in range(_REPLIES_PER_POLL if self._replies in ready else 0):
            if (answer := self._receive(self._replies, zmq.DONTWAIT)) is None:
                break
            yield answer
        for fd in ready.keys() & self._watched.keys():
            rank = self._watched[fd]
            child = self._children[rank]
            child.poll()
            if child.exitcode is None:
                continue
            self._poller.unregister(fd)
            # What it said before it died comes first.
            while self._replies.poll(5) and (answer := self._receive(self._replies, 0)):
                yield answer
                if answer[0].rank != rank:
                    break
            account = describe_exit(child.exitcode)
            if child.pid is None:
                account = "never started: the interpreter that was to start it has ended"
            crash = self._stack_files[rank].crash_report()
            yield Death(rank, child.pid, child.exitcode, f"{account}\n{crash}".rstrip())

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # awake already, or closed
            self._waker.send(b".")

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        with self._closing:
            children, files = self._children, self._stack_files
            if not files:
                return ["(no stack: the process is gone)"] * len(ranks)
            asked = [files[rank].ask(children[rank].pid, children[rank].signal) for rank in ranks]
            return [collect() for collect in asked]

    def is_stopped(self, rank: int) -> bool:
        pid = self._children[rank].pid
        return pid is not None and is_stopped(pid)

    def close(self, patience: Patience = None) -> None:
        with self._closing:
            self._stack_files = []
        with self._resources, contextlib.ExitStack() as ends:
            for child in self._children:
                ends.callback(child.close)
            if patience is not None:
                self._wait_for_exits(patience)
                for child in self._children:
                    child.signal(signal.SIGTERM)
                deadline = time.monotonic() + _TERM_SECONDS
                self._wait_for_exits(lambda: deadline - time.monotonic())
            for child in self._children:
                child.signal(signal.SIGKILL)

    def _wait_for_exits(self, seconds_left: Callable[[], float]) -> None:
        for child in self._children:
            while (left := seconds_left()) > 0 and not child.wait(min(left, 0.1)):
                pass
