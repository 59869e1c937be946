"""Makes a process a rank: its threads, device, random streams and process group."""

from __future__ import annotations

import dataclasses
import faulthandler
import logging
import operator
import os
import re
from typing import Any

import torch
import torch.distributed as dist

from . import rng
from .broadcast import _declare_world_of_one as declare_world_of_one
from .errors import SafeprocError
from .process import checked_seed, install_fork_guard, is_pinned, loaded_pools, usable_cpus
from .tensors import (
    _accelerator_type as accelerator_type,
    _Device as Device,
    _resolve_device as resolve_device,
)

__all__ = ["Worker", "bootstrap", "current_worker"]

# As torchrun, Open MPI and MPICH name them. `_srun_place` has SLURM's.
_VARIABLES = {
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "world_size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "siblings": ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "threads": ("OMP_NUM_THREADS",),
}
# These place a process in its launcher's job, and would mislead the ranks that it starts in turn.
_LAUNCHERS_OWN = (
    *("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"),
)


@dataclasses.dataclass(frozen=True)
class Worker:
    """This process's place. `seed` is the one that was given, the same on all ranks."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    seed: int | None
    threads: int


_current: Worker | None = None


def current_worker() -> Worker:
    if _current is None:
        raise SafeprocError("this process is no worker: use launch, or call bootstrap first")
    return _current


def bootstrap(
    rank: int | None = None,
    world_size: int | None = None,
    *,
    seed: int | None = None,
    device: Device | None = None,
    threads: int | None = None,
) -> Worker:
    """Set up a process that somebody else started, as `launch` sets up its own.

    What is not given comes from the launcher's environment. With MASTER_ADDR set, the ranks also
    join a default process group. A worker that calls this with no arguments stays as it is.
    """
    if _current and all(given is None for given in (rank, world_size, seed, device, threads)):
        return _current
    if dist.is_initialized():
        found = dist.get_rank(), dist.get_world_size()
    else:
        found = _variable("rank", 0), _variable("world_size", 1)
    rank = _at_least(0, "rank", found[0] if rank is None else rank)
    world_size = _at_least(1, "world_size", found[1] if world_size is None else world_size)
    if rank >= world_size:
        raise ValueError(f"rank {rank} does not fit a world_size of {world_size}")
    local_rank, siblings = _variable("local_rank", rank), _variable("siblings", world_size)
    # A launcher that shows each rank one GPU has chosen for us.
    place = (0, 1) if torch.accelerator.device_count() == 1 else (local_rank, siblings)
    worker = _become(
        rank,
        world_size,
        local_rank,
        _pick_device(device, *place),
        seed,
        _threads(threads, siblings),
    )
    if world_size > 1 and not dist.is_initialized() and "MASTER_ADDR" in os.environ:
        _join_group(worker)
    return worker


def _become(
    rank: int, world_size: int, local_rank: int, device: torch.device, seed: Any, threads: int
) -> Worker:
    global _current
    seed = None if seed is None else checked_seed(seed)
    if is_pinned():
        threads = 1
    torch.set_num_threads(threads)
    for pool in loaded_pools():
        if pool.user_api == "blas" and pool.num_threads > threads:
            pool.set_num_threads(threads)
    _select(device)
    if seed is not None:
        rng.seed_all(seed, "rank", rank)
    install_fork_guard()
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    declare_world_of_one(world_size == 1)
    _current = Worker(rank, world_size, local_rank, device, seed, threads)
    return _current


def _select(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.set_device_index(device)


def _publish(worker: Worker, siblings: int) -> None:
    """For libraries that read torchrun's variables. What another launcher set is wrong here."""
    place = {
        "RANK": worker.rank,
        "LOCAL_RANK": worker.local_rank,
        "WORLD_SIZE": worker.world_size,
        "LOCAL_WORLD_SIZE": siblings,
    }
    several = worker.world_size > 1
    os.environ.update({name: str(n) for name, n in place.items() if several or name in os.environ})


def _backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def _join_group(worker: Worker, backend: str | None = None, **options: Any) -> None:
    backend = backend or _backend(worker.device)
    dist.init_process_group(backend, rank=worker.rank, world_size=worker.world_size, **options)


def _pick_device(device: Device | None, local_rank: int, siblings: int) -> torch.device:
    """An accelerator with no index means one for each rank. Does not start the accelerator."""
    if device is None:
        count = torch.accelerator.device_count()
        if 0 < count < siblings:
            text = "%d ranks run on the CPU, as there are only %d GPUs; pass device= to choose"
            logging.getLogger("safeproc").warning(text, siblings, count)
        device = accelerator_type() if count >= siblings else "cpu"
    if isinstance(device, str | torch.device):
        kind = str(device).strip().lower()
        if kind.isalpha() and kind not in ("cpu", "meta"):
            device = f"{kind}:{local_rank}"
    return resolve_device(device)


def _threads(given: Any, siblings: int) -> int:
    if given is None:
        given = _variable("threads", max(1, usable_cpus() // max(siblings, 1)))
    return _at_least(1, "threads", given)


def _variable(meaning: str, default: int) -> int:
    for name in _VARIABLES[meaning]:
        if text := os.environ.get(name, "").strip():
            number = text.partition(",")[0].strip()  # OpenMP allows one for each level of nesting
            if not number.isdecimal():
                raise ValueError(f"the variable {name} must be a whole number, not {text!r}")
            return int(number)
    return _srun_place().get(meaning, default)


def _srun_place() -> dict[str, int]:
    """A batch script has most of these variables too, but no step, and is one process."""
    env = {name: value.strip() for name, value in os.environ.items() if name.startswith("SLURM_")}
    if not (env.get("SLURM_STEP_NUM_TASKS") and env.get("SLURM_PROCID")):
        return {}
    names = {"rank": "PROCID", "world_size": "STEP_NUM_TASKS", "local_rank": "LOCALID"}
    try:
        place = {key: int(env[f"SLURM_{n}"]) for key, n in names.items() if f"SLURM_{n}" in env}
        node = int(env.get("SLURM_NODEID", 0))
    except ValueError as error:
        raise ValueError(f"a variable of SLURM's must be a whole number: {error}") from None
    # "4(x2),3" means two nodes with 4 tasks each, and then one with 3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for tasks, nodes in runs:
        if (node := node - int(nodes or 1)) < 0:
            return place | {"siblings": int(tasks)}
    return place


def _forget_launcher() -> None:
    """In a rank of `launch`, whose owner may be another launcher's worker."""
    names = [name for name in os.environ if name.startswith(_LAUNCHERS_OWN)]
    if "TORCHELASTIC_RUN_ID" in names:  # its store is at this address
        names += "MASTER_ADDR", "MASTER_PORT"
    for name in names:
        os.environ.pop(name, None)


def _at_least(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)
