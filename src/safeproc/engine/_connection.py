"""Messages over a descriptor that never blocks: a pipe on one host, and TCP between hosts.

Each write is a length, a msgpack list of messages, and then any attached frames as they are.
"""

from __future__ import annotations

import collections
import itertools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from ..shm import allocate
from ._protocol import Command, Reply

Message = TypeVar("Message", Command, Reply)

_LENGTH = struct.Struct("<I")
_READ_SIZE = 1 << 16
_READS_AT_A_TIME = 64  # so that one peer cannot keep the reader from all else
_BUFFERS_AT_A_TIME = 256

_encode = msgspec.msgpack.Encoder().encode
_DECODERS: dict[type, Any] = {
    Command: msgspec.msgpack.Decoder(list[Command]).decode,
    Reply: msgspec.msgpack.Decoder(list[Reply]).decode,
}


class Attachment(list[Any]):
    """Frames that are too large for a message, where no shared memory can carry them."""


def to_buffers(messages: Sequence[Command] | Sequence[Reply]) -> list[Any]:
    frames: list[Any] = []
    for message in messages:
        if type(message.body) is Attachment:
            attachment: list[Any] = message.body
            frames += attachment
            message.body, message.attached = b"", [*map(len, attachment)]
    data = _encode(messages)
    return [_LENGTH.pack(len(data)) + data, *frames]


class Writer:
    """Keeps what the descriptor cannot take yet. `fd` may be set later."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = fd
        self._unsent: collections.deque[Any] = collections.deque()

    def write(self, buffers: list[Any]) -> bool:
        """False if this write left something for `flush`, and no earlier one has."""
        was_waiting = bool(self._unsent)
        self._unsent += buffers
        return was_waiting or self.fd is None or self.flush()

    def flush(self) -> bool:
        """True once all is written, or the peer is gone. Its reader notices that."""
        unsent = self._unsent
        assert self.fd is not None
        try:
            while unsent:
                written = os.writev(self.fd, [*itertools.islice(unsent, _BUFFERS_AT_A_TIME)])
                while unsent and written >= len(unsent[0]):
                    written -= len(unsent.popleft())
                if written:
                    unsent[0] = memoryview(unsent[0])[written:]
        except BlockingIOError:
            return False
        except OSError:
            unsent.clear()
        return True


class Reader(Generic[Message]):
    def __init__(self, fd: int, kind: type[Message]) -> None:
        self.fd = fd
        self.ended = False  # the peer has closed its end
        self._decode: Callable[[Any], list[Message]] = _DECODERS[kind]
        self._data = bytearray()
        self._incomplete: list[Message] = []  # messages whose frames are being read
        self._unfilled: collections.deque[memoryview] = collections.deque()

    def read(self) -> list[Message]:
        """The messages that have arrived whole."""
        messages: list[Message] = []
        try:
            for _ in range(_READS_AT_A_TIME):
                if self._unfilled:
                    count = os.readv(self.fd, [self._unfilled[0]])
                    self._note_filled(count, messages)
                else:
                    self._data += (chunk := os.read(self.fd, _READ_SIZE))
                    count = len(chunk)
                    self._parse(messages)
                if count < _READ_SIZE:
                    self.ended = not count
                    break
        except BlockingIOError:
            pass
        except (ConnectionError, TimeoutError):
            self.ended = True
        return messages

    def _parse(self, messages: list[Message]) -> None:
        data = self._data
        while len(data) > 4 and len(data) >= (end := 4 + _LENGTH.unpack_from(data)[0]):
            arrived = self._decode(data[4:end])
            del data[:end]
            for message in arrived:
                if message.attached is not None:
                    message.body = frames = Attachment(allocate(message.attached))
                    self._unfilled += filter(len, frames)
            (self._incomplete if self._unfilled else messages).extend(arrived)
            while self._unfilled and data:
                count = min(len(data), len(self._unfilled[0]))
                self._unfilled[0][:count] = data[:count]
                del data[:count]
                self._note_filled(count, messages)

    def _note_filled(self, count: int, messages: list[Message]) -> None:
        if rest := self._unfilled.popleft()[count:]:
            self._unfilled.appendleft(rest)
        elif not self._unfilled:
            messages += self._incomplete
            self._incomplete.clear()
