"""torch's modes that belong to a thread: gradients, inference and autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..tensors._devices import accelerator_type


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
