"""One reading of every `device=` argument."""

from __future__ import annotations

import functools
import numbers
import os
import sys
import threading
from typing import Any

import torch

Device = str | int | torch.device

_CPU = torch.device("cpu")
_home: tuple[torch.device, int] | None = None  # a worker's device, and its pid
_thread = threading.local()


def resolve_device(device: Device) -> torch.device:
    """The device that `device` names, which is there. An accelerator comes back with its index.

    An int is an index on this build's accelerator. No index means the current device, and asking
    for that starts the backend, as it does in torch. Nothing else here starts it.
    """
    kind, index = _split(device)
    if kind in ("cpu", "meta"):
        if index:
            raise _refusal(device, "the index is out of range")
        return _CPU if kind == "cpu" else torch.device("meta")
    kind = kind or accelerator_type()
    module: Any = getattr(torch, kind, None)
    count = _count(module)
    if not count:
        raise _refusal(device, f"this process has no {kind or 'accelerator'} device")
    if index is None:
        bind_thread()
        index = module.current_device() if hasattr(module, "current_device") else 0
    if not 0 <= index < count:
        raise _refusal(device, "the index is out of range")
    return torch.device(kind, index)


def select_device(device: torch.device) -> None:
    """Make it this thread's current one."""
    _thread.is_bound = True
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device.type)
        getattr(module, "set_device", torch.accelerator.set_device_index)(device.index)


def bind_process(device: torch.device) -> None:
    """The current device belongs to a thread, and a new one starts on device 0 whatever this is."""
    global _home
    select_device(device)
    is_first, _home = _home is None, (device, os.getpid()) if device.index or _home else None
    if is_first and _home:
        usual = threading.getprofile()

        def at_first_call(*_: object) -> None:
            sys.setprofile(usual)
            bind_thread()

        threading.setprofile(at_first_call)  # the only hook that runs in each new thread


def bind_thread() -> None:
    """Once in each thread. One that has left device 0 has made a choice of its own."""
    if _home and not hasattr(_thread, "is_bound") and _home[1] == os.getpid():
        _thread.is_bound, device = True, _home[0]
        if device.index and not torch.get_device_module(device.type).current_device():
            select_device(device)


def kind_of(device: Device) -> str:
    """The type of a device that may be on another machine, or "" for the accelerator there."""
    kind = _split(device)[0]
    try:
        return kind and torch.device(kind).type
    except RuntimeError:
        raise _refusal(device, 'write it as "cpu", "cuda" or "cuda:1"') from None


def _split(device: Device) -> tuple[str, int | None]:
    if isinstance(device, torch.device):
        return device.type, device.index
    if isinstance(device, str):
        return _parse(device)
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return "", int(device)
    raise _refusal(device, f"give a str, an int or a torch.device, not {type(device).__name__}")


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> tuple[str, int | None]:
    # Not torch.device(text): that keeps 8 bits of the index, so "cuda:256" would be device 0.
    kind, colon, index = (part.strip() for part in text.lower().partition(":"))
    if kind.isdecimal() and not colon:
        return "", int(kind)
    if not kind.isidentifier() or (colon and not index.removeprefix("-").isdecimal()):
        raise _refusal(text, 'write it as "cpu", "cuda" or "cuda:1"')
    return kind, int(index) if colon else None


def accelerator_type() -> str:
    """The accelerator that this torch was built for, or "". Starts nothing."""
    device = torch.accelerator.current_accelerator()
    return device.type if device else ""


def is_capturing(device: torch.device) -> bool:
    """Whether ops on `device` are being recorded into a graph instead of run."""
    module = _graph_module(device)
    return module is not None and module.is_current_stream_capturing()


@functools.cache  # device.type builds a new string each time, and this is on the sampling path
def _graph_module(device: torch.device) -> Any:
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "is_current_stream_capturing") else None


def _count(module: Any) -> int:
    # Not is_available(): that starts the CUDA driver, after which a fork is useless.
    return int(module.device_count()) if hasattr(module, "device_count") else 0


def _refusal(device: object, reason: str) -> ValueError:
    kind = accelerator_type() or "cuda"
    present = ["cpu", *(f"{kind}:{i}" for i in range(_count(getattr(torch, kind, None))))]
    return ValueError(f"cannot use device {device!r}: {reason}. Devices here: {', '.join(present)}")
