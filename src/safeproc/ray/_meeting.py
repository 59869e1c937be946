"""How the members of a new process group find each other. This runs in the members."""

from __future__ import annotations

import dataclasses
import datetime
import socket
from typing import Any

from ._extra import import_ray
from ._resources import assigned_device

LONGEST_SECONDS = 1e6  # a store's timeout overflows on much more

_listeners: dict[int, socket.socket] = {}
_named_groups: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Node:
    id: str
    address: str


@dataclasses.dataclass(frozen=True)
class Meeting:
    address: str
    port: int
    size: int
    timeout: float
    seed: int | None = None
    name: str | None = None


def group(name: str) -> Any:
    """In a member: the process group that `connect(..., name=name)` made."""
    if name not in _named_groups:
        raise ValueError(f"this process is in no group named {name!r}, but in {[*_named_groups]}")
    return _named_groups[name]


def this_node() -> Node:
    ray = import_ray()
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def listen(node: Node) -> int:
    """Rank 0 keeps the socket until its store takes it over, so nobody else can get the port."""
    while _listeners:
        _listeners.popitem()[1].close()  # of a meeting that never took place
    family = socket.AF_INET6 if ":" in node.address else socket.AF_INET
    listener = socket.create_server((node.address, 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _listeners[port] = listener
    return port


def join(meeting: Meeting, rank: int, node: Node) -> None:
    """Make the named group, or else take `rank` and make the default group."""
    import torch
    import torch.distributed as dist

    from .. import worker

    device = worker._current.device if worker._current else assigned_device()
    store = torch._C._distributed_c10d.TCPStore(
        meeting.address,
        meeting.port,
        is_master=rank == 0,
        timeout=datetime.timedelta(seconds=meeting.timeout),
        wait_for_workers=False,
        master_listen_fd=_listeners.pop(meeting.port).detach() if rank == 0 else None,
    )
    gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
    # A barrier too: from here on, a wait has the group's own long timeout.
    store.set(f"member/{rank}", f"{node.id} {gpu}")
    members = [store.get(f"member/{each}").split(b" ") for each in range(meeting.size)]
    store.set_timeout(dist.default_pg_timeout)
    nodes, gpus = zip(*members, strict=True)
    own_gpus = len(set(gpus) - {b""}) == meeting.size  # NCCL refuses two ranks on one GPU

    with worker._gloo_on(_interface(node.address)):
        if meeting.name is not None:
            _named_groups[meeting.name] = _second_group(store, rank, meeting.size, own_gpus)
            return
        local_rank, siblings = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
        threads = worker.current_worker().threads
        me = worker._become(rank, meeting.size, local_rank, device, meeting.seed, threads)
        # Libraries take LOCAL_RANK for the GPU's index, and Ray hides the other ranks' GPUs.
        index = local_rank if device.index is None else device.index
        worker._publish(dataclasses.replace(me, local_rank=index), siblings)
        worker._join_group(me, None if own_gpus else "gloo", store=store)


def _interface(address: str) -> str | None:
    """gloo would go by the host's name, which often leads to loopback."""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, all in interfaces if address in (a.address for a in all)), None)


def _second_group(store: Any, rank: int, size: int, own_gpus: bool) -> Any:
    """torch's new_group can only take ranks of the default group."""
    import torch

    dist: Any = torch.distributed
    made = dist.ProcessGroup(store, rank, size)
    kinds = dist.ProcessGroup.BackendType
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), rank, size)
    backends = dict.fromkeys(("cpu", "cuda"), (kinds.GLOO, gloo))
    if own_gpus and dist.is_nccl_available():
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("cuda/", store), rank, size)
        backends["cuda"] = kinds.NCCL, nccl
    made._set_default_backend(kinds.GLOO)
    for device, backend in backends.items():
        made._register_backend(torch.device(device), *backend)
    return made
