"""A rank's connection to its owner."""

from __future__ import annotations

import bdb
import contextlib
import math
import os
import select
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ..broadcast import _Spinner as Spinner
from ..codec import _dump as dump, _load as load
from ..errors import BroadcastError
from ..process import copy_exception, die_of
from ..shm import Arena, ArenaReader, Segment
from ._bodies import decode, to_body
from ._connection import Reader, Writer, to_buffers
from ._debugger import advice_for_debugger
from ._device_faults import is_fatal
from ._protocol import ALL_RANKS, FAILURE, SECONDARY, TAKEN, VALUE, Body, Command, Reply

_INT_LIMIT = 1 << 63


class Link:
    """Any thread may send. The arenas are for an owner on the same host."""

    def __init__(
        self,
        name: str,
        rank: int,
        read_fd: int,
        write_fd: int,
        incoming: ArenaReader | None = None,
        outgoing: Arena | None = None,
    ) -> None:
        self._name, self.rank, self.fd = name, rank, read_fd
        self._incoming, self._outgoing = incoming, outgoing
        self._reader, self._writer = Reader(read_fd, Command), Writer(write_fd)
        self._sending = threading.Lock()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(read_fd, select.POLLIN)
        self._writable.register(write_fd, select.POLLOUT)
        self._spinner: Spinner | None = None
        for fd in (read_fd, write_fd):
            os.set_blocking(fd, False)

    def stay_awake_between_calls(self, has_own_core: bool) -> None:
        self._spinner = Spinner(has_own_core)

    def wait(self) -> None:
        if self._spinner is None:
            self._readable.poll()
        else:
            self._spinner.wait(self._is_readable, lambda _: math.inf)

    def receive(self) -> list[Command]:
        commands = self._reader.read()
        if self._reader.ended and not commands:
            raise SystemExit("the owner of this rank is gone")
        return commands

    def send(self, *replies: Reply) -> None:
        buffers = to_buffers(replies)
        with self._sending:
            if not self._writer.write(buffers):
                while not self._writer.flush():
                    self._writable.poll()

    def arguments(self, command: Command) -> Any:
        body = command.body
        command.body = b""  # a command may be kept for as long as its call
        if self._incoming is not None and type(body) is Segment:
            result = load(self._incoming.get(body))
        else:
            result = decode(body)
        if command.report_taken:
            self.send(Reply(command.id, TAKEN))
        return result

    def reply(self, command: Command, value: Any, status: int = VALUE) -> Reply:
        """A value or an item, which is left out if the caller wants another rank's."""
        if command.reply != ALL_RANKS and command.reply != self.rank:
            return Reply(command.id, status)
        if type(value) is int and -_INT_LIMIT <= value < _INT_LIMIT:
            return Reply(command.id, status, value)
        try:
            return Reply(command.id, status, to_body(dump(value), self._outgoing))
        except SystemExit:
            raise
        except BaseException as error:
            return self.failure(command, error, "The result could not be encoded.\n")

    def failure(self, command: Command, error: BaseException, note: str = "") -> Reply:
        """SystemExit gets through, and ends the rank. So does the loss of its device."""
        if isinstance(error, SystemExit):
            raise error
        trace = "".join(traceback.format_exception(error)).rstrip()
        if is_fatal(error):
            die_of(f"the device cannot be used again, after\n{trace}")
        original: Body = b""
        with contextlib.suppress(Exception):
            original = to_body(_dump_error(error), self._outgoing)
        if isinstance(error, bdb.BdbQuit):
            note += advice_for_debugger()
        summary = _summary(traceback.format_exception_only(error))
        text = f"{summary}\n\nIn {self._name}:\n{note}{trace}"
        status = SECONDARY if _is_broken_collective(error, trace) else FAILURE
        return Reply(command.id, status, original, text.encode(errors="backslashreplace").decode())

    def _is_readable(self, block: bool, timeout: float = 0) -> bool:
        return bool(self._readable.poll(timeout * 1000))


def _dump_error(error: BaseException) -> Any:
    """An argument or attribute that cannot be pickled, such as a lock, goes as its repr."""

    def sendable(value: Any) -> Any:
        try:
            dump(value)
        except Exception:
            if isinstance(value, BaseException):
                return copy_exception(value, sendable)
            return (
                type(value)(map(sendable, value)) if type(value) in (list, tuple) else repr(value)
            )
        return value

    with contextlib.suppress(Exception):
        return dump(error)
    return dump(copy_exception(error, sendable))


def _summary(lines: Sequence[str]) -> str:
    """A SyntaxError shows its place in indented lines before its message."""
    return next(line for line in lines if line[0] != " ").strip()


def _is_broken_collective(error: BaseException, trace: str) -> bool:
    """Such an error is often only the effect of another rank's fault."""
    return isinstance(error, BroadcastError | dist.DistError) or (
        type(error) is RuntimeError and "gloo" in trace.rpartition("RuntimeError")[2].lower()
    )
