"""What an actor does to become a member of a process group, with Ray for the rendezvous."""

from __future__ import annotations

import dataclasses
import socket
from typing import Any

from ._extra import import_ray
from ._resources import assigned_device

LONGEST_SECONDS = 1e6  # a wait for a future overflows on much more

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


def listen(node: Node) -> int:
    """Rank 0 keeps the socket until its store takes it over, so nobody else can get the port."""
    from ..broadcast import _new_listener as new_listener

    while _listeners:
        _listeners.popitem()[1].close()  # of a rendezvous that never took place
    listener = new_listener(node.address)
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

    from .. import broadcast, worker

    device, size = worker._current.device if worker._current else assigned_device(), rendezvous.size
    listener = _listeners.pop(rendezvous.port) if rank == 0 else None
    store = broadcast._open_store(rendezvous.address, rendezvous.port, rendezvous.timeout, listener)
    nodes, own_gpus = broadcast._exchange_places(store, rank, size, node.id, device)
    # All have come, so from here on a wait has the group's own long timeout.
    store.set_timeout(dist.default_pg_timeout)

    if rendezvous.name is not None:
        made = broadcast._new_group(store, rank, size, node.address, own_gpus, rendezvous.timeout)
        _named_groups[rendezvous.name] = made
        return store, nodes
    local_rank, siblings = nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])
    threads = worker.current_worker().threads
    me = worker._become(rank, size, local_rank, device, rendezvous.seed, threads)
    # Libraries take LOCAL_RANK for the GPU's index, and Ray hides the other ranks' GPUs.
    index = local_rank if device.index is None else device.index
    worker._publish(dataclasses.replace(me, local_rank=index), siblings)
    if make_group:
        with broadcast._gloo_at(node.address):
            worker._join_group(me, own_gpus, store)
    return store, nodes
