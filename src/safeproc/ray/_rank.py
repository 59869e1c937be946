"""The actor that is one rank of `launch(runtime="ray")`, and how to look at it from its node.

Ray loads this before it assigns devices, so torch is imported later.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import socket
import sys
from typing import TYPE_CHECKING

from ..process import (
    StackFile,
    birth_time,
    has_ended,
    set_log_levels,
    update_environment,
    write_stacks_to,
)
from . import _members
from ._extra import import_ray
from ._hook import prepare_process
from ._members import Node, Rendezvous
from ._payloads import agree_with_rays_pickler
from ._resources import bootstrap_actor

if TYPE_CHECKING:
    from ..engine import Peers, Plan

_TOKEN_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Place:
    node: Node
    pid: int
    birth: int | None
    stack_path: str
    stack_requests: int  # the rank's descriptor of that pipe
    port: int  # for the owner's connection
    rendezvous_port: int  # on rank 0

    def is_running(self) -> bool:
        return not has_ended(self.pid, self.birth)

    def stacks(self) -> str:
        if not self.is_running():
            return "(no stack: the process is gone)"
        pipe = f"/proc/{self.pid}/fd/{self.stack_requests}"
        with open(self.stack_path, "rb") as file, open(pipe, "r+b", 0) as requests:
            os.set_blocking(requests.fileno(), False)
            return StackFile(file.fileno()).ask(self.pid, requests.fileno())()

    def crash_report(self) -> str:
        with open(self.stack_path, "rb") as file:
            return StackFile(file.fileno()).crash_report()


class EngineRank:
    def __init__(
        self, name: str, rank: int, log_levels: dict[str, int], env: dict[str, str | None]
    ) -> None:
        self._name, self._rank = name, rank
        changed = sorted(name for name, value in env.items() if os.environ.get(name) != value)
        if changed and "torch" in sys.modules:
            text = "%s came too late for the modules that Ray's setup hook has imported"
            logging.getLogger("safeproc").warning(text, ", ".join(changed))
        update_environment(env)
        prepare_process()
        agree_with_rays_pickler()
        logging.basicConfig()  # to stderr, which Ray passes on to the driver
        set_log_levels(log_levels)

    def __repr__(self) -> str:
        """Ray marks the actor's output with this."""
        return f"{self._name} rank {self._rank}"

    def arrive(self, hosting: bool) -> Place:
        from ..broadcast import _new_listener as new_listener

        context, pid = import_ray().get_runtime_context(), os.getpid()
        # Beside Ray's own logs, since it has to outlast a crash.
        logs = os.path.join(context.get_temp_dir(), context.get_session_name(), "logs")
        path = os.path.join(logs, f"safeproc-stacks-{context.get_worker_id()}.txt")
        requests, writer = os.pipe()
        write_stacks_to(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), requests)
        self._node = _members.this_node()
        self._listener = new_listener(self._node.address)
        ports = self._listener.getsockname()[1], _members.listen(self._node) if hosting else 0
        return Place(self._node, pid, birth_time(pid), path, writer, *ports)

    def serve(self, plan: Plan, rendezvous: Rendezvous, token: bytes) -> None:
        from ..engine import Link, Server

        with self._listener:
            self._owner = _accept_owner(self._listener, token)
        link = Link(plan.name, self._rank, self._owner.fileno(), self._owner.fileno())
        Server(link, plan, functools.partial(self._bootstrap, plan, rendezvous)).run()

    def _bootstrap(self, plan: Plan, rendezvous: Rendezvous) -> Peers:
        from .. import worker
        from ..engine import Peers, pin_cpus

        rank, size = self._rank, plan.world_size
        me = bootstrap_actor(plan.devices[rank], plan.threads)
        peers, local_rank = Peers(rank, size, 1), 0
        if size > 1 or plan.process_group:
            store, hosts = _members.join(rendezvous, rank, self._node, plan.process_group)
            local_rank, on_host = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
            peers = Peers(rank, size, on_host, store if size > 1 else None, self._node.address)
        threads = me.threads
        if pinned := pin_cpus(plan, rank, local_rank, peers.on_host):
            threads = plan.threads or pinned
        worker._become(rank, size, local_rank, me.device, plan.seed, threads)
        update_environment(plan.env[rank])  # the user's values come before torchrun's
        return peers


def _accept_owner(listener: socket.socket, token: bytes) -> socket.socket:
    """Commands hold pickles, so they must come from whoever sent the token through Ray."""
    listener.setblocking(True)
    while True:
        peer = listener.accept()[0]
        peer.settimeout(_TOKEN_SECONDS)
        with contextlib.suppress(OSError):
            if secrets.compare_digest(peer.recv(len(token), socket.MSG_WAITALL), token):
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                return peer
        peer.close()
