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
    from .engine._handles import EngineGroup, EngineHandle
    from .engine._launch import launch
    from .engine._ledger import Health
    from .process._context import get_context
    from .process._guard import fork_guard, install_fork_guard
    from .process._hazards import Hazard, fork_hazards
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
    "SafeprocError",
    "UnsafeForkError",
    "Worker",
    "WorkerDiedError",
    "bootstrap",
    "current_worker",
    "empty_pool",
    "fork_guard",
    "fork_hazards",
    "get_context",
    "install_fork_guard",
    "launch",
]

_SUBMODULES = ("broadcast", "codec", "ray", "rng", "tensors", "zmq")
_HOMES = {
    "engine._handles": ("EngineGroup", "EngineHandle"),
    "engine._launch": ("launch",),
    "engine._ledger": ("Health",),
    "process._context": ("get_context",),
    "process._guard": ("fork_guard", "install_fork_guard"),
    "process._hazards": ("Hazard", "fork_hazards"),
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
