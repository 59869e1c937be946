"""Seeds and offsets for custom kernels, taken from a torch generator."""

from __future__ import annotations

import ctypes
import operator
import os
import threading
from typing import SupportsIndex

import torch

from ..tensors import _Device as Device, _is_capturing as is_capturing
from ._defaults import default_generator, device_of, generator_device
from ._replay import check_draw, place_of

_CPU, _Generator = torch.device("cpu"), torch.Generator
_lock = threading.Lock()
with torch.inference_mode(False):  # or a first import in inference mode would freeze it
    _drawn = torch.empty((), dtype=torch.int64, device="cpu")  # reused: a new one doubles the cost
_draw, _drawn_value = _drawn.random_, ctypes.c_int64.from_address(_drawn.data_ptr())  # no .item()


def seed_and_offset(
    increment: SupportsIndex,
    generator: torch.Generator | None = None,
    device: Device | None = None,
) -> tuple[int, int]:
    """Reserve `increment` Philox draws for each thread of a kernel, and say where they start.

    The increment is rounded up to a multiple of 4, and torch's next op starts past it. Give a
    generator, or a device to use its default one. The seed is unsigned and can reach 2**64 - 1.
    A CPU generator has no offset, so it gives a fresh seed and offset 0.
    """
    increment = operator.index(increment)
    if increment < 0:
        raise ValueError(f"increment counts draws, so it cannot be {increment}")
    if generator is None or device is not None:
        generator = _choose(generator, device)
    home = generator.device if type(generator) is _Generator else device_of(generator)
    if home == _CPU:
        with _lock:
            _draw(generator=generator)
            check_draw(generator.initial_seed(), seed := _drawn_value.value)
            return seed, 0
    if is_capturing(home):
        raise RuntimeError(
            "a graph is being captured: it would keep these integers, and every replay would "
            "draw the same numbers. Use rng.seed_and_offset_tensors"
        )
    with _lock:
        check_draw(seed := generator.initial_seed(), offset := generator.get_offset())
        generator.set_offset(offset + (increment + 3) // 4 * 4)
        return seed, offset


def seed_and_offset_tensors(
    generator: torch.Generator | None = None,
    device: Device | None = None,
    *,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A seed and an offset in int64 device tensors. In a CUDA graph, each replay refills them.

    One of torch's own kernels draws the seed, and torch advances those at each replay. A fresh
    seed opens a whole Philox stream, so the offset is 0 and there is no increment to get wrong.
    `out` is an earlier result to refill in place.
    """
    generator = _choose(generator, device)
    home = generator_device(device_of(generator) if device is None else device)
    seed, offset = out or (torch.empty(1, dtype=torch.int64, device=home) for _ in range(2))
    if any((t.dtype, t.numel(), t.device) != (torch.int64, 1, home) for t in (seed, offset)):
        raise ValueError(f"out must be two int64 tensors of one element on {home}")
    if not is_capturing(home):
        check_draw(generator.initial_seed(), place_of(generator.get_state()))
    return seed.random_(generator=generator), offset.zero_()


def _choose(generator: torch.Generator | None, device: Device | None) -> torch.Generator:
    if generator is None:
        if device is None:
            raise ValueError("give a generator, or a device to use that device's default generator")
        return default_generator(device)
    if device is not None:
        # torch itself compares only the type. A torch.Generator("cuda") may have no index.
        home, wanted = device_of(generator), generator_device(device)
        if home.type != wanted.type or home.index not in (None, wanted.index):
            raise ValueError(f"the generator is on {home}, but the device is {wanted}")
    return generator


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()  # the thread that held it did not come along


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
