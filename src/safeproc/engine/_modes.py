"""torch's modes that belong to a thread: gradients, inference and autocast."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, NamedTuple

import torch

from ..tensors import _accelerator_type as accelerator_type


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, tuple[bool, torch.dtype]]  # by device type

    @classmethod
    def current(cls) -> Modes:
        kinds = filter(None, ("cpu", accelerator_type()))
        autocast = {k: (torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @classmethod
    def initial(cls) -> Modes:
        return cls(True, False, {k: (False, v[1]) for k, v in cls.current().autocast.items()})

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        outer = Modes.current()
        try:
            with torch.inference_mode(self.inference):
                self._set()
                yield
        finally:
            outer._set()

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


async def with_own_modes(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a task that may wait inside `with torch.no_grad()`, unseen by the other tasks."""
    await _switching_modes(function())


@types.coroutine
def _switching_modes(coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    modes, thrown = Modes.current(), None
    while True:
        with modes.applied():
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration:
                return
            modes = Modes.current()
        try:
            thrown = None
            yield awaited
        except BaseException as error:
            thrown = error
