"""Makes a process a rank: its threads, device, random streams and process group."""

from __future__ import annotations

import dataclasses
import faulthandler
import itertools
import logging
import operator
import os
import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import broadcast, rng
from .errors import SafeprocError
from .process import (
    checked_seed,
    install_fork_guard,
    is_pinned,
    launcher_variable,
    loaded_pools,
    usable_cpus,
)
from .tensors import (
    _accelerator_type as accelerator_type,
    _bind_process as bind_process,
    _Device as Device,
    _kind_of as kind_of,
    _resolve_device as resolve_device,
)

__all__ = ["Worker", "bootstrap", "current_worker"]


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
_meetings = itertools.count()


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
        found = launcher_variable("rank", 0), launcher_variable("world_size", 1)
    rank = _at_least(0, "rank", found[0] if rank is None else rank)
    world_size = _at_least(1, "world_size", found[1] if world_size is None else world_size)
    if rank >= world_size:
        raise ValueError(f"rank {rank} does not fit a world_size of {world_size}")
    seed = None if seed is None else checked_seed(seed)
    meets = world_size > 1 and not dist.is_initialized() and "MASTER_ADDR" in os.environ
    store = _meet(rank, world_size) if meets else None
    seen = _find_place(store, rank, world_size, device) if meets else _guess_place(rank, world_size)
    local_rank = launcher_variable("local_rank", seen.local_rank, (rank, world_size))
    siblings = launcher_variable("siblings", seen.siblings, (rank, world_size))
    # A launcher that shows each rank one GPU has chosen for us.
    chosen = _pick_device(device, *((0, 1) if seen.has_own_gpu else (local_rank, siblings)))
    worker = _become(rank, world_size, local_rank, chosen, seed, _threads(threads, siblings))
    if meets:
        own_gpus = broadcast._exchange_places(store, rank, world_size, "", chosen)[1]
        _join_group(worker, own_gpus, store)
    return worker


class _Place(NamedTuple):
    local_rank: int
    siblings: int  # the ranks on this host
    has_own_gpu: bool  # it sees just one, which no other rank does


def _meet(rank: int, world_size: int) -> Any:
    """The store that `init_process_group` would open. torchrun's outlasts a restart."""
    c10d: Any = dist
    store = next(c10d.rendezvous("env://", rank, world_size, timeout=dist.default_pg_timeout))[0]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return c10d.PrefixStore(f"safeproc/{attempt}/{next(_meetings)}", store)


def _find_place(store: Any, rank: int, size: int, device: Device | None) -> _Place:
    wants_gpu = device is None or kind_of(device) not in ("cpu", "meta")
    sees_one = wants_gpu and torch.accelerator.device_count() == 1
    gpu = broadcast._device_identity(resolve_device(0)) if sees_one else ""
    places = broadcast._gather_in_store(store, "host", rank, size, f"{socket.gethostname()} {gpu}")
    hosts, gpus = zip(*(place.split(" ", 1) for place in places), strict=True)
    has_own_gpu = sees_one and gpus.count(gpu) == 1
    return _Place(hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]), has_own_gpu)


def _guess_place(rank: int, size: int) -> _Place:
    """With nobody to ask. A job that has more ranks than this host has GPUs may span hosts."""
    count = torch.accelerator.device_count()
    local_rank = launcher_variable("local_rank", None, (rank, size))
    fits = local_rank is not None and local_rank < count
    may_hide = "TORCHELASTIC_RUN_ID" not in os.environ  # torchrun does not
    names = os.environ.keys() - {"NVIDIA_VISIBLE_DEVICES"}  # which is for a whole container
    hides = may_hide and any(name.endswith("_VISIBLE_DEVICES") for name in names)
    return _Place(rank, min(size, count) if fits else size, count == 1 and hides)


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
    bind_process(device)
    if seed is not None:
        rng.seed_all(seed, "rank", rank)
    install_fork_guard()
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    broadcast._declare_world_of_one(world_size == 1)
    _current = Worker(rank, world_size, local_rank, device, seed, threads)
    return _current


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


def _join_group(worker: Worker, own_gpus: bool, store: Any) -> None:
    """`own_gpus` is what the ranks have agreed on, so they all take the same backend."""
    kind = worker.device.type
    backend = f"cpu:gloo,{kind}:{broadcast._device_backend(kind)}" if own_gpus else "gloo"
    dist.init_process_group(backend, rank=worker.rank, world_size=worker.world_size, store=store)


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
        given = launcher_variable("threads", max(1, usable_cpus() // max(siblings, 1)))
    return _at_least(1, "threads", given)


def _at_least(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)
