"""Refuses a draw that activation checkpointing cannot repeat.

It runs a function again during backward, and rewinds only torch's default generators for that.
Any other has moved on, and would give gradients for numbers that the forward pass never used.
"""

from __future__ import annotations

import collections
import inspect
from collections.abc import Hashable

import torch

from .._private_torch import backward_task

_recent: collections.deque[Hashable] = collections.deque(maxlen=1 << 14)  # the latest is first


def check_draw(start: Hashable) -> None:
    """`start` names the place in a stream. A recomputation must find one that was used before."""
    if backward_task() == -1 or not _is_recomputing():
        _recent.appendleft(start)
    elif start not in _recent:
        raise RuntimeError(
            "activation checkpointing is running this again, but cannot rewind the generator, so "
            "the gradients would be wrong. Put `with rng.using(generator)` around the checkpointed "
            "call and use the default generator inside, or make the generator inside it"
        )


def place_of(state: torch.Tensor) -> int:
    return hash(state.numpy().tobytes())


def _is_recomputing() -> bool:
    """A hook, or a custom function's backward, runs only once and may draw what it likes."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module in ("torch.utils.checkpoint", "torch.autograd.graph"):
            return bool(module == "torch.utils.checkpoint")
        frame = frame.f_back
    return False
