"""The process layer under a PyTorch inference engine or RL trainer.

Names load on first use, so importing this loads no torch, starts no thread and changes nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    BroadcastError,
    DeadlineError,
    RemoteError,
    SafeprocError,
    UnsafeForkError,
    WorkerDiedError,
)

if TYPE_CHECKING:
    from ._launch import launch
    from ._multiprocessing import get_context
    from .broadcast import _join as join
    from .engine import EngineGroup, EngineHandle, Health, Request, Stats, batched
    from .process import Hazard, fork_guard, fork_hazards, install_fork_guard
    from .shm import empty_pool
    from .worker import Worker, bootstrap, current_worker

__all__ = [
    "BroadcastError",
    "DeadlineError",
    "EngineGroup",
    "EngineHandle",
    "Hazard",
    "Health",
    "RemoteError",
    "Request",
    "SafeprocError",
    "Stats",
    "UnsafeForkError",
    "Worker",
    "WorkerDiedError",
    "batched",
    "bootstrap",
    "current_worker",
    "empty_pool",
    "fork_guard",
    "fork_hazards",
    "get_context",
    "install_fork_guard",
    "join",
    "launch",
]

_SUBMODULES = ("broadcast", "codec", "ray", "rng", "tensors", "zmq")
_HOMES = {
    "_launch": ("launch",),
    "_multiprocessing": ("get_context",),
    "broadcast._rendezvous": ("join",),
    "engine": ("EngineGroup", "EngineHandle", "Health", "Request", "Stats", "batched"),
    "process": ("Hazard", "fork_guard", "fork_hazards", "install_fork_guard"),
    "shm": ("empty_pool",),
    "worker": ("Worker", "bootstrap", "current_worker"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
