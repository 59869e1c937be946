"""What is kept for each process group: its transports, and whether its ranks are still in step."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import _private_torch as private
from ..errors import BroadcastError, DeadlineError, SafeprocError
from ..shm import empty_pool
from ..tensors import _accelerator_type as accelerator_type, _resolve_device as resolve_device
from ._device import DeviceTransport
from ._device_job import abort_if_connected
from ._gloo import GROUP_TAG, HOSTS_TAG
from ._groups import group_of_mesh
from ._shm import Host, host_key, new_address
from ._transport import EVERYONE, Members, Transport
from ._tree import TreeTransport
from ._wait import seconds_of

_SET_UP = 1  # a tag
_logger = logging.getLogger("safeproc.broadcast")
_channels: dict[int, Channel] = {}
_world_of_one = False


class Channel:
    def __init__(self, group: Any, names: list[int] | None = None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        known = private.registry().pg_group_ranks.get(group)
        # A group that torch does not know has no global ranks.
        self.names: list[int] = names or (
            sorted(known, key=known.__getitem__) if known else list(range(self.size))
        )
        self.places = {name: rank for rank, name in enumerate(self.names)}
        self.transports: dict[str, Transport] = {}
        self.in_use = threading.Lock()
        self.pair_locks: dict[tuple[int | None, int], threading.Lock] = {}  # by sender and receiver
        self.failure: SafeprocError | None = None
        self.route, self.obstacle = "shm", ""
        self.hosts = list(range(self.size))  # each rank's leader, once that is known
        self.weight_plans: dict[object, Any] = {}  # the one that was used last is last
        self.device_type: str | None = None  # of the tensors that go from device to device
        self._device: torch.device | None = None
        self._pid = os.getpid()
        if self.size > 1:
            self.has_gloo, self.device_type = _backends(group)
            backend = private.backends_of(group).get(self.device_type or "")
            self.needs_own_gpus = backend is not None and backend.name() == "nccl"  # until checked
            alive = weakref.ref(group)
            timeout = functools.partial(
                _timeout, alive, "cpu" if self.has_gloo else self.device_type
            )
            self.members = Members(self.rank, self.names, alive, timeout)

    def device(self) -> torch.device:
        """This rank's own device, so that no context is made on another rank's."""
        if self._device is None:  # it is kept, since the current device belongs to a thread
            bound = getattr(self.members.group(), "bound_device_id", None)
            self._device = bound or resolve_device(self.device_type or "cpu")
        return self._device

    def open(self, name: str, deadline: float | None) -> Transport | None:
        """The first use of a transport is a collective itself. None if the ranks disagree."""
        if "group" not in self.transports:
            self.transports["group"] = (
                TreeTransport(self.members, range(self.size), None, GROUP_TAG)
                if self.has_gloo
                else DeviceTransport(self.members, self.device())
            )
        if name != "group" and "auto" not in self.transports:
            if not self._share_memory(deadline):
                return None
            _logger.info("ranks %s use %s%s", self.names, self.route, self.obstacle)
        return self.transports.get(name)

    def _share_memory(self, deadline: float | None) -> bool:
        whole, host = self.transports["group"], None
        with contextlib.ExitStack() as stack:
            offer: Any
            try:
                offer = host_key(), new_address()
                stack.callback(os.close, offer[1].fd)
            except (OSError, AttributeError, TypeError) as error:  # the last two: not Linux
                offer = repr(error)
            offers = gather_plain(whole, _SET_UP, self.rank, offer, deadline)
            if offers is None:
                return False
            problems = [each if type(each) is str else "" for each in offers]
            if not any(problems):
                first: dict[object, int] = {}
                leaders = [first.setdefault(key, rank) for rank, (key, _) in enumerate(offers)]
                self.hosts = leaders
                near = {r: address for r, (key, address) in enumerate(offers) if key == offer[0]}
                problem = ""
                try:
                    host = Host(self.rank, near) if len(near) > 1 else None
                except OSError as error:
                    problem = repr(error)
                problems = gather_plain(whole, _SET_UP, self.rank, problem, deadline) or []

        obstacles = [f"rank {name}: {p}" for name, p in zip(self.names, problems, strict=True) if p]
        hosts = 0 if obstacles else len(first)
        if hosts == 1 or (1 < hosts < self.size and self.has_gloo):
            self.transports["auto"] = TreeTransport(self.members, leaders, host, HOSTS_TAG)
            self.route = "shm" if hosts == 1 else "shm+group"
        else:
            self.transports["auto"], self.route = whole, "group"
        if hosts == 1:
            self.transports["shm"] = self.transports["auto"]
        else:
            obstacles.append("they are on different hosts, or of different users")
            self.obstacle = f" ({obstacles[0]})"
        return True

    def check_usable(self) -> None:
        if self.failure is not None:
            raise BroadcastError(
                f"this group is out of use, so make a new one; earlier, {self.failure}",
                getattr(self.failure, "rank", None),
            )

    def fail(self, cause: BaseException) -> None:
        """The ranks are out of step for good."""
        self._leave(cause)
        if self.device_type:
            abort_if_connected(self.members.group())

    def _leave(self, cause: BaseException) -> None:
        """Tell the others, so that they do not wait."""
        if self.failure is None:
            name = self.names[self.rank]
            # A copy: the original's traceback would keep the group and the payload alive.
            self.failure = (
                pickle.loads(pickle.dumps(cause))
                if isinstance(cause, BroadcastError | DeadlineError)
                else BroadcastError(f"rank {name} was interrupted by {cause!r:.500}", name)
            )
            for transport in set(self.transports.values()):
                transport.abort(self.failure)

    def close(self) -> None:
        if os.getpid() == self._pid:
            name = self.names[self.rank]
            self._leave(BroadcastError(f"rank {name} has left the group", name))
            transports, self.transports = set(self.transports.values()), {}
            for transport in transports:
                transport.close()
            if transports or self.pair_locks:
                empty_pool()


def gather_plain(
    transport: Transport, tag: int, rank: int, value: object, deadline: float | None
) -> list[Any] | None:
    """Every rank's small value, in rank order."""
    others = transport.exchange(tag, {EVERYONE: [pickle.dumps(value)]}, deadline)
    if others is None:
        return None
    return [value if r == rank else pickle.loads(others[r][0]) for r in range(len(others) + 1)]


def _backends(group: Any) -> tuple[bool, str | None]:
    """Whether gloo carries CPU tensors, and which device type has a backend of its own."""
    names = {kind: backend.name() for kind, backend in private.backends_of(group).items()}
    names = names or {"cuda" if group.name() == "nccl" else "cpu": group.name()}
    others = [kind for kind in (accelerator_type(), "cpu") if names.get(kind, "gloo") != "gloo"]
    return names.get("cpu") == "gloo", others[0] if others else None


def _timeout(group: Callable[[], Any], device_type: Any) -> float:
    backend = group()
    backend = private.backends_of(backend).get(device_type, backend)
    limit = private.backend_timeout(backend, dist.default_pg_timeout)
    return float(limit.total_seconds())


def declare_world_of_one(alone: bool) -> None:
    """A lone worker has no process group, yet its code may call collectives."""
    global _world_of_one
    _world_of_one = alone


def channel_of(group: Any, timeout: Any = None) -> Channel:
    """`timeout` is for a mesh whose ranks have yet to form a group."""
    if group is None:
        group = private.default_group()
    return _channels.get(id(group)) or _new_channel(group, timeout)


def _new_channel(group: Any, timeout: Any) -> Channel:
    if group is None:
        if not _world_of_one:
            raise ValueError("there is no default process group: initialise one, or pass group=")
        return Channel(None)
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the group")
    names = None
    if hasattr(group, "get_coordinate"):
        group, names = group_of_mesh(group, math.inf if timeout is None else seconds_of(timeout))
        if id(group) in _channels:
            return _channels[id(group)]
    if not hasattr(group, "allgather"):
        raise TypeError(f"group must be a process group or a mesh, not {type(group).__name__}")
    _watch_forks()
    made = Channel(group, names)
    channel = _channels.setdefault(id(group), made)
    if channel is made:
        weakref.finalize(group, _forget, id(group))
        # destroy_process_group drops this store, though the user may still hold the group.
        if entry := private.registry().pg_map.get(group):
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
