"""The descriptors that travel beside a pickle, and the reducers that put them there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing import context, reduction
from typing import Any

from ..process import Descriptor, memory_file, reduce_portably


class _Arrived(threading.local):
    descriptors: Sequence[Descriptor] = ()
    token = b""


_arrived = _Arrived()


def expect(fds: Sequence[int], token: bytes = b"") -> None:
    """For the next pickle that this thread loads. It takes them over."""
    _arrived.descriptors, _arrived.token = [*map(Descriptor, fds)], token


@dataclasses.dataclass
class _Passed:
    token: bytes
    index: int

    def detach(self) -> int:
        if self.token != _arrived.token:
            raise pickle.UnpicklingError(
                "this message's tensors came beside it, and are gone; use recv(), or load what "
                "recv_bytes() gave in the same thread before receiving again"
            )
        return _arrived.descriptors[self.index].detach()


class Attachments:
    """It has the interface through which multiprocessing's reducers reach a new child."""

    def __init__(self, token: bytes = b"") -> None:
        self.token, self.DupFd = token, functools.partial(_Passed, token)
        self.fds: list[int] = []
        self.owners: list[object] = []  # keep the descriptors open
        self._file: _File | None = None

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        outer = context.get_spawning_popen()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            yield
        finally:
            context.set_spawning_popen(outer)

    def file(self) -> _File:
        """For bytes that would fill a pipe. It is made at the first use."""
        if self._file is None:
            descriptor = Descriptor(memory_file("message"))
            self._file = _File(descriptor, self.DupFd(self.duplicate_for_child(descriptor.fd)))
        return self._file

    def start_new_file(self) -> None:
        """Between two pickles, since each closes its file when it has loaded."""
        self.owners.append(self._file)
        self._file = None

    def reduce(self, obj: Any, copies_devices: bool = False) -> Any:
        if "torch" in sys.modules:
            from ._tensors import reduce_for

            if (reduced := reduce_for(self, obj, copies_devices)) is not NotImplemented:
                return reduced
        return reduce_portably(obj)

    def dumps(self, obj: Any) -> memoryview:
        _Pickler(file := io.BytesIO(), self).dump(obj)
        return file.getbuffer()


@dataclasses.dataclass(eq=False)
class _File:
    descriptor: Descriptor
    passed: _Passed

    def __reduce__(self) -> Any:
        return _take, (self.passed,)


def _take(passed: _Passed) -> Descriptor:
    return Descriptor(passed.detach())


class _Pickler(reduction.ForkingPickler):
    def __init__(self, file: io.BytesIO, attachments: Attachments) -> None:
        super().__init__(file)
        self.reducer_override = attachments.reduce  # type: ignore[method-assign]
