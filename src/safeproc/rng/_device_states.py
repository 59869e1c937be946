"""The accelerator's part of a snapshot. A backend that has not started stays that way."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import _private_torch as private
from ..process import accelerator_module, seed_accelerators
from ..tensors import (
    _accelerator_type as accelerator_type,
    _is_capturing as is_capturing,
    _resolve_device as resolve_device,
)
from ._defaults import default_generator

Saved = dict[str, Any]


def save_devices() -> Saved | None:
    """The state of each device's default generator, or None where no device has one yet."""
    module = accelerator_module()
    if not _is_running(module):
        waiting = private.queued_seeding(module)
        restored = isinstance(waiting, functools.partial) and waiting.func is _load_at_start
        return checked_devices(**waiting.args[0]) if waiting and restored else None
    generators = _generators(module)
    return {
        "kind": accelerator_type(),
        "current": resolve_device(accelerator_type()).index,
        "states": [generator.get_state() for generator in generators],
        "used": [index for index, generator in enumerate(generators) if generator.get_offset()],
    }


def checked_devices(kind: str, current: int, states: list[Any], used: list[int]) -> Saved:
    """A private copy of what `save_devices` gave, with its tensors on the CPU."""
    if not {current, *used} <= set(range(len(states))):
        raise ValueError("a device has no state")
    if any(state.dtype != torch.uint8 or state.shape != states[0].shape for state in states):
        raise ValueError("a device's state is not its bytes")
    states = [state.to("cpu", copy=True) for state in states]
    return {"kind": kind, "current": current, "states": states, "used": list(used)}


def restore_devices(saved: Saved | None, cpu_seed: int) -> None:
    module = accelerator_module()
    running = _is_running(module)
    if not saved or saved["kind"] != accelerator_type():
        # No device here had drawn yet, and seeding gives each the seed that the CPU reports.
        seed_accelerators(cpu_seed)
    elif running:
        states = dict(enumerate(saved["states"]))
        then, now = saved["current"], resolve_device(saved["kind"]).index
        states[then], states[now] = states.get(now, states[then]), states[then]
        _load(saved, states)
    else:
        # Queued as a seeding, so that it replaces one that is waiting. What set_rng_state queues
        # runs before such a seeding, and is lost.
        private.queue_seeding(module, functools.partial(_load_at_start, saved))


def _load_at_start(saved: Saved) -> None:
    # set_device starts the backend before it switches, so any device may be about to be current.
    _load(saved, {index: saved["states"][index] for index in saved["used"]})


def _load(saved: Saved, states: dict[int, torch.Tensor]) -> None:
    for index, generator in enumerate(_generators(accelerator_module())):
        generator.set_state(states.get(index, saved["states"][saved["current"]]))


def _generators(module: Any) -> list[torch.Generator]:
    return [default_generator(index) for index in range(module.device_count())]


def _is_running(module: Any) -> bool:
    """Refuses under graph capture, where the state holds offsets within the graph."""
    if module is None or not getattr(module, "is_initialized", module.device_count)():
        return False
    if is_capturing(torch.device(accelerator_type())):
        raise RuntimeError("generator state cannot be saved or restored during graph capture")
    return True
