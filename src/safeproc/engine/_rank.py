"""The main of a local rank's process."""

from __future__ import annotations

import dataclasses
import os
import signal
import socket
import stat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import worker
from .._multiprocessing import inherit
from .._private_cpython import forget_multiprocessing_parent, join_threads
from ..broadcast import (
    _exchange_places as exchange_places,
    _gloo_at as gloo_at,
    _new_listener as new_listener,
    _open_store as open_store,
)
from ..process import (
    forget_launcher,
    leave_a_jobs_sigterm_to_the_owner,
    memory_file,
    set_title,
    update_environment,
    write_stacks_to,
)
from ..shm import Arena, ArenaReader
from ._debugger import lend_terminal_to_breakpoints
from ._link import Link
from ._modes import Modes
from ._output import redirect_output
from ._plan import Plan, Recipe
from ._server import Server
from ._setup import Peers, pin_cpus

_LOOPBACK = "127.0.0.1"


class Descriptors(NamedTuple):
    commands: int
    replies: int
    owner_arena: int
    own_arena: int
    store: int
    stacks: int
    stack_requests: int
    stdout: int
    stderr: int
    log: int


@dataclasses.dataclass
class Rank:
    rank: int
    plan: Plan
    recipe: Recipe | None
    inherited: bytes  # its descriptors follow the rank's own

    def __call__(self, passed: list[int]) -> None:
        count = len(Descriptors.__annotations__)
        fds, plan = Descriptors(*passed[:count]), self.plan
        inherit(self.inherited, passed[count:])
        _shed_handlers()
        write_stacks_to(fds.stacks, fds.stack_requests)
        lend_terminal_to_breakpoints(plan.label(self.rank))
        redirect_output(fds[-3:])
        set_title(f"safeproc-rank{self.rank} {plan.name}")
        forget_launcher()
        update_environment(plan.env[self.rank])
        incoming, outgoing = ArenaReader(fds.owner_arena), Arena(fds.own_arena)
        link = Link(plan.name, self.rank, fds.commands, fds.replies, incoming, outgoing)
        server = Server(link, plan, lambda: self._bootstrap(fds.store), self.recipe)
        self.recipe = None
        with Modes.initial().applied():  # not those of the code that forked
            server.run()
        outgoing.close()
        join_threads()

    def _bootstrap(self, store_fd: int) -> Peers:
        plan, rank, size = self.plan, self.rank, self.plan.world_size
        pinned = pin_cpus(plan, rank, rank, size)
        threads = worker._threads(plan.threads, 1 if pinned else size)
        device, index = plan.devices[rank], rank
        if plan.hides_devices:  # only the rank can tell which ones it sees
            index, count = (0, 1) if torch.accelerator.device_count() == 1 else (rank, size)
            device = worker._pick_device(device, index, count)
        me = worker._become(rank, size, rank, device, plan.seed, threads)
        worker._publish(dataclasses.replace(me, local_rank=index), size)
        update_environment(plan.env[rank])  # the user's values come before torchrun's
        if size == 1 and not plan.process_group:
            return Peers(rank, size, size)
        store = _open_store(store_fd, rank, plan.start_timeout)
        if plan.process_group:
            own_gpus = exchange_places(store, rank, size, "local", device)[1]
            with gloo_at(_LOOPBACK):
                worker._join_group(me, own_gpus, store)
        return Peers(rank, size, size, store if size > 1 else None, _LOOPBACK)


def new_store() -> int:
    """An unnamed file, which can be opened only through /proc, or else a port on loopback."""
    if os.path.exists("/proc/self/fd"):
        return memory_file("store")
    return new_listener(_LOOPBACK).detach()


def _open_store(fd: int, rank: int, seconds: float) -> Any:
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return dist.FileStore(f"/proc/self/fd/{fd}", -1)  # type: ignore[attr-defined]
    with socket.socket(fileno=fd) as listener:
        return open_store(_LOOPBACK, listener.getsockname()[1], seconds, None if rank else listener)


def _shed_handlers() -> None:
    os.setsid()  # the terminal's Ctrl-C is for the owner, who closes the engines
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    leave_a_jobs_sigterm_to_the_owner()
    forget_multiprocessing_parent()
