"""A rank's output and log records, carried to the owner and marked with the rank."""

from __future__ import annotations

import codecs
import contextlib
import json
import logging
import os
import re
import select
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ..process import loggers

STREAMS = ("stdout", "stderr", "log")

_PARTIAL_LINE_SECONDS = 0.2
_LONGEST_LINE = 1 << 16
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class _Forwarder(logging.Handler):
    def __init__(self, fd: int) -> None:
        super().__init__()
        self._pipe = open(fd, "wb")  # noqa: SIM115  (for the life of the process)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            fields = {k: v for k, v in vars(record).items() if type(v) in (str, int, float, bool)}
            fields.pop("msg", None)  # `message` has it
            self._pipe.write(json.dumps(fields).encode() + b"\n")  # it allows surrogates
            self._pipe.flush()
        except Exception:
            self.handleError(record)


def redirect_output(pipes: Sequence[int]) -> None:
    """In the rank: send all output into `pipes`, one for each of STREAMS."""
    for standard, fd in enumerate((os.open(os.devnull, os.O_RDONLY), *pipes[:2])):
        os.dup2(fd, standard)
        os.close(fd)
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "closefd": False}
    sys.stdin = open(0, **options)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(fd, "w", 1, **options) for fd in (1, 2))  # noqa: SIM115
    for logger in loggers():
        if logger.propagate:  # the owner's copies of these handlers will get the record
            logger.handlers = []
    logging.root.addHandler(_Forwarder(pipes[2]))


class _Source:
    def __init__(self, rank: int, label: str, stream: str) -> None:
        self.rank, self.prefix, self.stream = rank, f"[{label}] ", stream
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.partial: list[str] = []  # pieces, since joining at each read would be quadratic
        self.partial_size = 0
        self.mid_line = False

    def feed(self, data: bytes) -> None:
        """With no data, pass on an unfinished line too, such as a progress bar."""
        text = self.decoder.decode(data)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1
        if self.stream != "log" and (not data or self.partial_size + len(text) > _LONGEST_LINE):
            cut = len(text)
        elif not cut:
            self.partial += filter(None, [text])
            self.partial_size += len(text)
            return
        whole, rest = "".join([*self.partial, text[:cut]]), text[cut:]
        self.partial, self.partial_size = [rest] if rest else [], len(rest)
        with contextlib.suppress(Exception):  # a closed stream must not block the rank
            if whole:
                (self._log if self.stream == "log" else self._print)(whole)

    def _print(self, text: str) -> None:
        marked = []
        for line in _LINE.findall(text):
            # A progress bar begins with a carriage return, which is no line of its own.
            if not self.mid_line and line != "\r":
                marked.append(self.prefix)
            marked.append(line)
            self.mid_line = line[-1] not in "\r\n"
        stream = getattr(sys, self.stream)
        stream.write("".join(marked))
        stream.flush()

    def _log(self, text: str) -> None:
        for line in text.split("\n")[:-1]:
            fields = json.loads(line)
            message = self.prefix + fields.pop("message")
            record = logging.makeLogRecord(fields | {"msg": message, "rank": self.rank})
            logging.getLogger(record.name).handle(record)


class Relay:
    """In the owner. It has a thread of its own, since writing to a terminal can block."""

    def __init__(self, pipes: Sequence[Sequence[int]], labels: Sequence[str]) -> None:
        self._sources = {
            fd: _Source(rank, labels[rank], stream)
            for rank, fds in enumerate(pipes)
            for fd, stream in zip(fds, STREAMS, strict=True)
        }
        self._stopping, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._run, name="safeproc-output", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.write(self._stop, b".")
        os.close(self._stop)
        self._thread.join(2)

    def _run(self) -> None:
        events = select.poll()
        for fd in (*self._sources, self._stopping):
            events.register(fd, select.POLLIN)
        while True:
            unfinished = any(source.partial for source in self._sources.values())
            ready = dict(events.poll(_PARTIAL_LINE_SECONDS * 1000 if unfinished else None))
            for fd in ready.keys() - {self._stopping}:
                if data := os.read(fd, 1 << 16):
                    self._sources[fd].feed(data)
                else:
                    events.unregister(fd)
            if ready.keys() <= {self._stopping}:
                for source in self._sources.values():
                    source.feed(b"")
                if ready:
                    break
        for fd in (*self._sources, self._stopping):
            os.close(fd)
