"""Bootstraps a Ray worker from the resources that Ray gave it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._extra import import_ray
from ._hook import prepare_process
from ._payloads import agree_with_rays_pickler

if TYPE_CHECKING:
    import torch

    from ..worker import Worker

# Ray names a GPU by its entry in the first of these that is set.
_VISIBLE_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def local_index(assigned: str | int, environ: Mapping[str, str]) -> int:
    """torch's index for the GPU that Ray calls `assigned`, a machine-wide number or a UUID."""
    name = str(assigned).strip()
    variable = next((each for each in _VISIBLE_DEVICES if each in environ), None)
    if variable is None and name.isdecimal():
        return int(name)
    visible = [entry.strip() for entry in environ.get(variable or "", "").split(",")]
    if name not in visible:
        shown = f"{variable}={environ[variable]}" if variable else "no list of visible devices"
        raise ValueError(f"Ray assigned GPU {name}, but this process has {shown}")
    return visible.index(name)


def assigned_device(device: Any = None) -> torch.device:
    """An accelerator with no index means the one that Ray assigned."""
    from .. import worker
    from ..tensors import _accelerator_type as accelerator_type

    context = import_ray().get_runtime_context()
    indices = [local_index(gpu, os.environ) for gpu in context.get_accelerator_ids()["GPU"]]
    if device is None:
        device = (indices and accelerator_type()) or "cpu"
    return worker._pick_device(device, min(indices, default=0), 1)


def bootstrap_actor(device: Any = None, threads: int | None = None) -> Worker:
    """Become a lone worker."""
    from .. import worker
    from ..process import launcher_variable, seed_globals

    prepare_process()
    agree_with_rays_pickler()
    if threads is None:  # Ray sets this variable from the CPUs, unless the user has set it
        threads = launcher_variable("threads", 1)
    # A seed in a module that all actors import would give them one stream.
    seed_globals(os.urandom(64))
    return worker._become(0, 1, 0, assigned_device(device), None, max(threads, 1))
