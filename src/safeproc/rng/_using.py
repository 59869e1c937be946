"""Lends a generator's stream to the ops that take no generator argument."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from .. import _private_torch as private
from ..tensors import _is_capturing as is_capturing
from ._defaults import default_generator, device_of
from ._replay import check_draw, place_of


class _Loan:
    """`owner`'s stream runs in the default generator, and `owner` itself stands still."""

    def __init__(self, owner: torch.Generator) -> None:
        self.owner = owner
        self.parked = owner.get_state()
        self.touched = False

    def give_back(self, default: torch.Generator) -> None:
        self.touched |= not torch.equal(self.owner.get_state(), self.parked)
        self.owner.set_state(default.get_state())

    def take(self, default: torch.Generator) -> None:
        self.parked = self.owner.get_state()
        default.set_state(self.parked)


_lock = threading.RLock()
_loans: dict[torch.Generator, list[_Loan]] = {}  # for each default generator, innermost last


@contextlib.contextmanager
def using(generator: torch.Generator) -> Iterator[torch.Generator]:
    """Make dropout, `rand_like` and the like draw from `generator`, on its device.

    Afterwards `generator` has advanced and the default stream has not. The value of the block is
    the generator to pass to ops that do take one. Blocks nest, and threads take turns.
    """
    device = device_of(generator)
    default = default_generator(device)
    if is_capturing(device):
        raise RuntimeError(
            "rng.using cannot switch streams while a graph is being captured; "
            "put the block around graph.replay() instead"
        )
    # Two Python objects can wrap one generator.
    if private.generator_identity(generator) == private.generator_identity(default):
        yield default
        return
    with _lock:
        loans = _loans.setdefault(default, [])
        if not loans:
            loans.append(_Loan(default.clone_state()))  # keeps the default stream meanwhile
        loans[-1].give_back(default)
        loans.append(loan := _Loan(generator))
        loan.take(default)
        start = loan.parked
        try:
            yield default
        finally:
            interleaved = _end(loan, loans, default)
            if not torch.equal(start, generator.get_state()):
                check_draw(generator.initial_seed(), place_of(start))
    if interleaved:
        raise RuntimeError(
            "two rng.using blocks overlapped, so one drew from the other's stream; "
            "do not await or yield inside the block"
        )
    if loan.touched:
        raise RuntimeError(
            "the generator was used directly inside rng.using, so its numbers came twice; write "
            "`with rng.using(generator) as active` and pass generator=active, or pass none"
        )


def _end(loan: _Loan, loans: list[_Loan], default: torch.Generator) -> bool:
    """Hand the default generator to the enclosing block. True if a later block was still open."""
    if loan not in loans:
        return False  # a forked child: going back would repeat its parent's default stream
    innermost = loans[-1]
    innermost.give_back(default)
    loans.remove(loan)
    loans[-1].take(default)
    if len(loans) == 1:
        loans.clear()
    return innermost is not loan


def _forget_loans() -> None:
    global _lock
    _lock = threading.RLock()
    for loans in _loans.values():
        loans.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loans)
