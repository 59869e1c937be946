"""What is kept for each process group: its wires, and whether its ranks are still in step."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..errors import BroadcastError, DeadlineError, SafeprocError
from ..tensors._devices import accelerator_type
from ._device import DeviceWire
from ._gloo import GlooWire
from ._hosts import HostsWire
from ._shm import ShmWire, host_key
from ._wire import EVERYONE, Members, Wire

_SET_UP = 1  # a tag
_logger = logging.getLogger("safeproc.broadcast")
_channels: dict[int, Channel] = {}
_world_of_one = False


class Channel:
    def __init__(self, group: Any) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        known = dist.distributed_c10d._world.pg_group_ranks.get(group)
        # A group that torch does not know has no global ranks.
        self.names: list[int] = (
            sorted(known, key=known.__getitem__) if known else list(range(self.size))
        )
        self.places = {name: rank for rank, name in enumerate(self.names)}
        self.wires: dict[str, Wire] = {}
        self.in_use = threading.Lock()
        self.failure: SafeprocError | None = None
        self.route, self.obstacle = "shm", ""
        self.device_type: str | None = None  # of the tensors that go from device to device
        self._pid = os.getpid()
        if self.size > 1:
            self.has_gloo, self.device_type = _backends(group)
            timeout = _timeout(group, "cpu" if self.has_gloo else self.device_type)
            self.members = Members(self.rank, self.names, weakref.ref(group), timeout)

    def device(self) -> torch.device:
        """This rank's own device, so that no context is made on another rank's."""
        bound = getattr(self.members.group(), "bound_device_id", None)
        return bound or torch.device(self.device_type or "cpu")

    def open(self, transport: str, deadline: float | None) -> Wire | None:
        """The first use of a transport is a collective itself. None if the ranks disagree."""
        if "group" not in self.wires:
            everyone = range(self.size)
            self.wires["group"] = (
                GlooWire(self.members, everyone, lane=0)
                if self.has_gloo
                else DeviceWire(self.members, self.device())
            )
        if transport != "group" and "auto" not in self.wires:
            if not self._share_memory(deadline):
                return None
            _logger.info("ranks %s use %s%s", self.names, self.route, self.obstacle)
        return self.wires.get(transport)

    def _share_memory(self, deadline: float | None) -> bool:
        whole = self.wires["group"]
        with contextlib.ExitStack() as undo:
            offer: Any
            try:
                local = ShmWire(self.members)
                undo.callback(local.close)
                offer = host_key(), local.address
            except (OSError, AttributeError, TypeError) as error:  # the last two: not Linux
                offer = repr(error)
            offers = gather_plain(whole, _SET_UP, self.rank, offer, deadline)
            if offers is None:
                return False
            problem = next(
                (f"rank {self.names[r]}: {o}" for r, o in enumerate(offers) if type(o) is str), ""
            )
            if not problem:
                hosts = [host for host, _ in offers]
                leaders = [hosts.index(host) for host in hosts]
                near = {r: offers[r][1] for r in range(self.size) if hosts[r] == offer[0]}
                try:
                    local.attach(near)
                except OSError as error:
                    problem = f"rank {self.names[self.rank]}: {error!r}"
                problems = gather_plain(whole, _SET_UP, self.rank, problem, deadline) or []
                problem = next(filter(None, problems), "")

            heads = [] if problem else sorted(set(leaders))
            self.obstacle = f" ({problem or 'they are on different hosts, or of different users'})"
            if len(heads) == 1:
                local.fallback = whole
                self.wires["auto"] = self.wires["shm"] = local
                self.obstacle = ""
            elif 1 < len(heads) < self.size and self.has_gloo:
                local.fallback = GlooWire(self.members, list(near), lane=1)
                across = GlooWire(self.members, heads, lane=2) if self.rank in heads else None
                self.wires["auto"] = HostsWire(self.members, leaders, local, across)
                self.route = "shm+group"
            else:
                self.wires["auto"], self.route = whole, "group"
                return True
            undo.pop_all()
            return True

    def fail(self, cause: BaseException) -> None:
        """The ranks are out of step for good. Tell the others, so that they do not wait."""
        if self.failure is None:
            name = self.names[self.rank]
            # A copy: the original's traceback would keep the group and the payload alive.
            self.failure = (
                pickle.loads(pickle.dumps(cause))
                if isinstance(cause, BroadcastError | DeadlineError)
                else BroadcastError(f"rank {name} was interrupted by {cause!r:.500}", name)
            )
            for wire in self._outermost_wires():
                wire.give_up(self.failure)

    def close(self) -> None:
        if os.getpid() == self._pid:
            name = self.names[self.rank]
            self.fail(BroadcastError(f"rank {name} has left the group", name))
            for wire in self._outermost_wires():
                wire.close()
            self.wires.clear()

    def _outermost_wires(self) -> list[Wire]:
        """The shared-memory wire looks after the one that it falls back on."""
        return [self.wires["shm"]] if "shm" in self.wires else list(set(self.wires.values()))


def gather_plain(
    wire: Wire, tag: int, rank: int, value: object, deadline: float | None
) -> list[Any] | None:
    """Every rank's small value, in rank order."""
    parcels = wire.exchange(tag, [pickle.dumps(value)], EVERYONE, deadline)
    if parcels is None:
        return None
    return [value if r == rank else pickle.loads(parcels[r][0]) for r in range(len(parcels) + 1)]


def _backends(group: Any) -> tuple[bool, str | None]:
    """Whether gloo carries CPU tensors, and which device type has a backend of its own."""
    names = {d.type: group._get_backend(d).name() for d in getattr(group, "_device_types", ())}
    names = names or {"cuda" if group.name() == "nccl" else "cpu": group.name()}
    others = [kind for kind in (accelerator_type(), "cpu") if names.get(kind, "gloo") != "gloo"]
    return names.get("cpu") == "gloo", others[0] if others else None


def _timeout(backend: Any, device_type: Any) -> float:
    if getattr(backend, "_device_types", None):
        backend = backend._get_backend(torch.device(device_type))
    limit = getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)
    return float(limit.total_seconds())


def declare_world_of_one(alone: bool) -> None:
    """A lone worker has no process group, yet its code may call collectives."""
    global _world_of_one
    _world_of_one = alone


def channel_of(group: Any) -> Channel:
    if group is None:
        group = dist.distributed_c10d._world._default_pg  # dist.group.WORLD, without its two calls
    return _channels.get(id(group)) or _new_channel(group)


def _new_channel(group: Any) -> Channel:
    if group is None:
        if not _world_of_one:
            raise ValueError("there is no default process group: initialise one, or pass group=")
        return Channel(None)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the group")
    if not hasattr(group, "allgather"):
        raise TypeError(f"group must be a process group, not {type(group).__name__}")
    _watch_forks()
    made = Channel(group)
    channel = _channels.setdefault(id(group), made)
    if channel is made:
        weakref.finalize(group, _forget, id(group))
        # destroy_process_group drops this store, though the user may still hold the group.
        if entry := dist.distributed_c10d._world.pg_map.get(group):
            weakref.finalize(entry[1], channel.close)
    return channel


def _forget(key: int) -> None:
    _channels.pop(key).close()


@functools.cache
def _watch_forks() -> None:
    def disown() -> None:
        for channel in _channels.values():
            channel.failure = BroadcastError("this process is a fork of the group's member")

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown)
