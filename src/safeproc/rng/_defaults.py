"""Finds torch's own generator of a device, and checks the generators that callers pass."""

from __future__ import annotations

import torch

from .. import _private_torch as private
from ..tensors import _Device as Device, _resolve_device as resolve_device


def default_generator(device: Device) -> torch.Generator:
    """The generator that torch's own ops use on `device`, so `torch.manual_seed` governs it.

    A device with no index means the current one, looked up at each call.
    """
    device = generator_device(device)
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return private.default_mps_generator()  # type: ignore[no-any-return]
    module = getattr(torch, device.type)
    if not hasattr(module, "default_generators"):
        raise ValueError(f"torch.{device.type} does not expose its default generators")
    if not module.default_generators:
        module.init()  # the tuple is empty until then, and init() replaces it
    found: torch.Generator = module.default_generators[device.index]
    return found


def generator_device(device: Device) -> torch.device:
    """Like `resolve_device`, for a device that has to draw numbers."""
    device = resolve_device(device)
    if device.type == "meta":
        raise ValueError("the meta device has no generator: use 'cpu' or an accelerator")
    return device


def device_of(generator: torch.Generator) -> torch.device:
    """The device of an argument that has to be a generator."""
    if not hasattr(generator, "initial_seed"):
        kind = type(generator)
        raise TypeError(
            f"expected a torch.Generator, not {kind.__module__}.{kind.__name__}; "
            "rng.generator(seed) makes one, and rng.default_generator(device) finds torch's"
        )
    return generator.device
