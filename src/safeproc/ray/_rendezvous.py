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
class Rendezvous:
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


def new_listener(node: Node) -> socket.socket:
    family = socket.AF_INET6 if ":" in node.address else socket.AF_INET
    return socket.create_server((node.address, 0), family=family, backlog=socket.SOMAXCONN)


def listen(node: Node) -> int:
    """Rank 0 keeps the socket until its store takes it over, so nobody else can get the port."""
    while _listeners:
        _listeners.popitem()[1].close()  # of a rendezvous that never took place
    listener = new_listener(node)
    port: int = listener.getsockname()[1]
    _listeners[port] = listener
    return port


def join(
    rendezvous: Rendezvous, rank: int, node: Node, make_group: bool = True
) -> tuple[Any, list[str]]:
    """Make the named group, or else take `rank` and make the default group.

    Gives the store, and each member's node.
    """
    import torch.distributed as dist

    from .. import worker

    device, size = worker._current.device if worker._current else assigned_device(), rendezvous.size
    store = dist.TCPStore(  # type: ignore[attr-defined]
        rendezvous.address,
        rendezvous.port,
        is_master=rank == 0,
        timeout=datetime.timedelta(seconds=rendezvous.timeout),
        wait_for_workers=False,
        master_listen_fd=_listeners.pop(rendezvous.port).detach() if rank == 0 else None,
    )
    nodes, own_gpus = worker._exchange_places(store, rank, size, node.id, device)
    # All have come, so from here on a wait has the group's own long timeout.
    store.set_timeout(dist.default_pg_timeout)

    with worker._gloo_on(interface_of(node.address)):
        if rendezvous.name is not None:
            _named_groups[rendezvous.name] = worker._second_group(store, "", rank, size, own_gpus)
            return store, nodes
        local_rank, siblings = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
        threads = worker.current_worker().threads
        me = worker._become(rank, size, local_rank, device, rendezvous.seed, threads)
        # Libraries take LOCAL_RANK for the GPU's index, and Ray hides the other ranks' GPUs.
        index = local_rank if device.index is None else device.index
        worker._publish(dataclasses.replace(me, local_rank=index), siblings)
        if make_group:
            worker._join_group(me, None if own_gpus else "gloo", store=store)
    return store, nodes


def interface_of(address: str) -> str | None:
    """gloo would go by the host's name, which often leads to loopback."""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, all in interfaces if address in (a.address for a in all)), None)
