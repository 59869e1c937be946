"""Process groups beside torch's own, whose `new_group` can take only ranks of the default group."""

from __future__ import annotations

import contextlib
import datetime
import logging
import math
import os
import socket
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _private_torch as private
from ..errors import BroadcastError, DeadlineError
from ..tensors import _resolve_device as resolve_device

LONGEST_SECONDS = 1e6  # a store's timeout overflows on much more

_INTERFACE, _WATCHDOG = "GLOO_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CONNECT_SECONDS = 10.0  # at least, once all members have come

_c10d: Any = dist
_mesh_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]
_mesh_groups = weakref.WeakKeyDictionary()  # by the default group, and then by their ranks


def _limit(seconds: float) -> datetime.timedelta:
    """To a store, zero would mean no limit."""
    return datetime.timedelta(seconds=min(max(seconds, 0.001), LONGEST_SECONDS))


def new_listener(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def open_store(host: str, port: int, seconds: float, listener: socket.socket | None) -> Any:
    """Rank 0 hands over its `listener`, since torch's own would listen on every interface."""
    return _c10d.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=_limit(seconds),
        wait_for_workers=False,
        master_listen_fd=listener and listener.detach(),
    )


def device_backend(device_type: str) -> str | None:
    """The one that torch has for this type of device, such as NCCL, if that is not gloo."""
    name = _c10d.Backend.default_device_backend_map.get(device_type, "gloo")
    return name if name != "gloo" and dist.is_backend_available(name) else None


def device_identity(device: torch.device) -> str:
    """Equal where NCCL sees one GPU. It starts the driver, but makes no context."""
    properties = getattr(torch.get_device_module(device.type), "get_device_properties", repr)
    name = getattr(properties(device), "uuid", None) or f"{socket.gethostname()}/{device}"
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        name = f"{name}/{os.getpid()}"
    return f"{name}/{os.environ.get('NCCL_HOSTID', '')}"


def gather_in_store(
    store: Any,
    topic: str,
    rank: int,
    size: int,
    text: str,
    seconds: float = math.inf,
    names: Sequence[int] = (),
) -> list[str]:
    keys = [f"{topic}/{each}" for each in range(size)]
    store.set(keys[rank], text)
    try:
        store.wait(keys, store.timeout if seconds == math.inf else _limit(seconds))
    except RuntimeError:  # each kind of store has its own error for a timeout
        late = [each for each, key in enumerate(keys) if not store.check([key])]
        late = [names[each] for each in late] if names else late
        raise DeadlineError(f"the new group timed out waiting for ranks {late}", late) from None
    return [store.get(key).decode() for key in keys]


def exchange_places(
    store: Any,
    rank: int,
    size: int,
    host: str,
    device: torch.device,
    seconds: float = math.inf,
    names: Sequence[int] = (),
) -> tuple[list[str], bool]:
    """Each rank's host, and whether each has a GPU of its own. NCCL refuses two ranks on one."""
    gpu = device_identity(device) if device_backend(device.type) else ""
    places = gather_in_store(store, "member", rank, size, f"{host} {gpu}", seconds, names)
    hosts, gpus = zip(*(place.split(" ", 1) for place in places), strict=True)
    if rank == 0 and (shared := [r for r, gpu in enumerate(gpus) if gpu and gpus.count(gpu) > 1]):
        text = "ranks %s share a GPU, which NCCL refuses, so their group has gloo alone"
        logging.getLogger("safeproc").warning(text, shared)
    return list(hosts), len(set(gpus) - {""}) == size


def new_group(
    store: Any, rank: int, size: int, address: str | None, own_gpus: bool, seconds: float
) -> Any:
    """gloo listens at `address`. `seconds` limit its connecting, and not the later calls."""
    made, kinds = _c10d.ProcessGroup(store, rank, size), _c10d.ProcessGroup.BackendType
    limit = _limit(max(seconds, _CONNECT_SECONDS))
    address = None if _INTERFACE in os.environ else address
    gloo = private.new_gloo(_c10d.PrefixStore("cpu/", store), rank, size, address, limit)
    private.set_backend_timeout(gloo, dist.default_pg_timeout)
    backends = dict.fromkeys(("cpu", "cuda"), (kinds.GLOO, gloo))
    if own_gpus and dist.is_nccl_available():
        backends["cuda"] = kinds.NCCL, _new_nccl(_c10d.PrefixStore("cuda/", store), rank, size)
    private.register_backends(made, backends)
    return made


def _new_nccl(store: Any, rank: int, size: int) -> Any:
    """Its watchdog would end this process when a member of the other job dies."""
    if _WATCHDOG in os.environ:
        return _c10d.ProcessGroupNCCL(store, rank, size)
    os.environ[_WATCHDOG] = "0"
    try:
        return _c10d.ProcessGroupNCCL(store, rank, size)
    finally:
        del os.environ[_WATCHDOG]


def form_group(
    store: Any, rank: int, size: int, address: str | None, seconds: float, names: Sequence[int] = ()
) -> Any:
    """It has NCCL too if every member is using a GPU of its own."""
    device = resolve_device("cuda" if torch.cuda.is_initialized() else "cpu")
    try:
        own_gpus = exchange_places(store, rank, size, "", device, seconds, names)[1]
        return new_group(store, rank, size, address, own_gpus, seconds)
    except RuntimeError as error:
        raise BroadcastError(f"a rank was lost while the group was forming: {error}") from error


def gloo_at(address: str) -> contextlib.AbstractContextManager[None]:
    """For `init_process_group`, whose gloo would go by the host's name, often to loopback.

    An interface's name would not do: gVisor lists its IPv4 and IPv6 addresses in a random order.
    """
    return contextlib.nullcontext() if _INTERFACE in os.environ else private.gloo_made_at(address)


def group_of_mesh(mesh: Any, seconds: float) -> tuple[Any, list[int] | None]:
    """The group of all its ranks, and their global ranks if torch does not know that group."""
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not a member of the mesh")
    world, ranks = private.default_group(), sorted(mesh.mesh.flatten().tolist())
    for dim in range(mesh.ndim):
        if mesh.size(dim) == len(ranks):
            return mesh.get_group(dim), None
    if len(ranks) == world.size():
        return world, None
    groups, key = _mesh_groups.setdefault(world, {}), tuple(ranks)
    if key not in groups:
        store = _c10d.PrefixStore(f"safeproc/mesh/{ranks}", private.store_of(world))
        groups[key] = form_group(store, ranks.index(world.rank()), len(ranks), None, seconds, ranks)
    return groups[key], ranks
