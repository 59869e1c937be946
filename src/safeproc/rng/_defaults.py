"""Finds torch's own generator of a device."""

from __future__ import annotations

import torch

from safeproc.tensors._devices import Device, resolve_device


def default_generator(device: Device) -> torch.Generator:
    """The generator that torch's own ops use on `device`, so `torch.manual_seed` governs it.

    A device with no index means the current one, looked up at each call.
    """
    device = generator_device(device)
    if device.type == "cpu":
        return torch.default_generator
    module = getattr(torch, device.type)
    found: torch.Generator
    if device.type == "mps":
        found = module._get_default_mps_generator()
    elif hasattr(module, "default_generators"):
        if not module.default_generators:
            module.init()  # the tuple is empty until then, and init() replaces it
        found = module.default_generators[device.index]
    else:
        raise ValueError(f"torch.{device.type} does not expose its default generators")
    return found


def generator_device(device: Device) -> torch.device:
    """Like `resolve_device`, for a device that has to draw numbers."""
    device = resolve_device(device)
    if device.type == "meta":
        raise ValueError("the meta device has no generator: use 'cpu' or an accelerator")
    return device
