"""Refuses a draw that activation checkpointing cannot repeat.

It runs a function again during backward, and rewinds only torch's default generators for that.
Any other has moved on, and would give gradients for numbers that the forward pass never used.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Hashable

import torch

from .._private_torch import backward_task

_KEPT_DRAWS = 1 << 14

# For each seed, the places in its stream at which draws began, in order, with the draws' numbers.
_streams: dict[int, dict[Hashable, int]] = {}
_numbers = itertools.count(1)


def check_draw(seed: int, start: Hashable) -> None:
    """`start` names a place in a seed's stream. A recomputation must find one that was used."""
    if backward_task() == -1 or not _is_recomputing():
        if (starts := _streams.get(seed)) is None:
            starts = _streams[seed] = {}
        elif start in starts:  # the stream runs again, and has yet to reach the later places
            with contextlib.suppress(KeyError):  # another thread took them
                while starts.popitem()[0] != start:
                    pass
        starts[start] = number = next(_numbers)
        if not number % _KEPT_DRAWS:
            _forget_before(number - _KEPT_DRAWS)
    elif start not in _streams.get(seed, ()):
        raise RuntimeError(
            "activation checkpointing is running this again, but cannot rewind the generator, so "
            "the gradients would be wrong. Put `with rng.using(generator)` around the checkpointed "
            "call and use the default generator inside, or make the generator inside it"
        )


def place_of(state: torch.Tensor) -> int:
    return hash(state.numpy().tobytes())


def _forget_before(oldest: int) -> None:
    for seed, starts in _streams.copy().items():
        if kept := {start: n for start, n in starts.copy().items() if n >= oldest}:
            _streams[seed] = kept
        else:
            _streams.pop(seed, None)


def _is_recomputing() -> bool:
    """A hook, or a custom function's backward, runs only once and may draw what it likes."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module in ("torch.utils.checkpoint", "torch.autograd.graph"):
            return bool(module == "torch.utils.checkpoint")
        frame = frame.f_back
    return False
