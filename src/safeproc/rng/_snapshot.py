"""Saves and restores the global generators, in a form that `weights_only` loading accepts."""

from __future__ import annotations

import copy
import operator
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _private_torch as private
from ..process import children_state, set_children_state
from ._device_states import checked_devices, restore_devices, save_devices

_VERSION = 1


def snapshot() -> dict[str, Any]:
    """The state of torch's default generators, numpy's global one and `random`. Starts no GPU."""
    lineage, started = children_state()
    return {
        "version": _VERSION,
        "torch": torch.get_rng_state(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "random": random.getstate(),
        "accelerator": save_devices(),
        "children": (lineage.hex(), started),
    }


def restore(state: Mapping[str, Any]) -> None:
    """Go back to a `snapshot()`. A damaged one is refused before anything changes. Starts no GPU.

    The stream of the device that was current goes to the device that is current now.
    """
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"expected what rng.snapshot() returned, not this {type(state).__name__}")
    if state["version"] != _VERSION:
        raise ValueError(
            f"this snapshot has version {state['version']!r}, and this safeproc reads version "
            f"{_VERSION}: upgrade safeproc"
        )
    try:
        # .cpu() because of torch.load(map_location=...); tuples because some codecs give lists.
        for_torch, saved = state["torch"].cpu(), state["accelerator"]
        version, words, gauss = state["random"]
        for_random = version, tuple(words), gauss
        seed = torch.Generator().set_state(for_torch).initial_seed()
        copy.deepcopy(private.global_numpy_state()).set_state(state["numpy"])
        random.Random().setstate(for_random)
        saved = saved and checked_devices(**saved)
        children = children_state()  # the first release saved none
        if "children" in state:
            lineage, started = state["children"]
            children = bytes.fromhex(lineage), operator.index(started)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"this snapshot is damaged: {error!r}") from error

    restore_devices(saved, seed)  # first, since it can refuse
    torch.set_rng_state(for_torch)
    np.random.set_state(state["numpy"])
    random.setstate(for_random)
    set_children_state(*children)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
