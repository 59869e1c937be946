"""The main of a local rank's process."""

from __future__ import annotations

import dataclasses
import os
import signal
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import worker
from .._private_cpython import forget_multiprocessing_parent, join_threads, use_resource_tracker
from ..broadcast import _exchange_places as exchange_places, _gloo_at as gloo_at
from ..process import set_title, update_environment, write_stacks_to
from ..shm import Arena, ArenaReader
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
    stdout: int
    stderr: int
    log: int


@dataclasses.dataclass
class Rank:
    rank: int
    plan: Plan
    log_levels: dict[str, int]
    recipe: Recipe | None

    def __call__(self, passed: list[int]) -> None:
        count = len(Descriptors.__annotations__)
        fds, plan = Descriptors(*passed[:count]), self.plan
        # The owner's resource tracker follows, if it runs. One of the rank's own would unlink the
        # shared memory that the rank attaches to, and could be killed along with the rank.
        for tracker in passed[count:]:
            use_resource_tracker(tracker)
        _shed_inheritance()
        write_stacks_to(fds.stacks)
        redirect_output(fds[-3:], self.log_levels)
        set_title(f"safeproc-rank{self.rank} {plan.name}")
        worker._forget_launcher()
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
        store = dist.FileStore(f"/proc/self/fd/{store_fd}", -1)  # type: ignore[attr-defined]
        if plan.process_group:
            # NCCL refuses two ranks on one GPU, and all ranks need the same backend.
            if plan.hides_devices:
                own_gpus = exchange_places(store, rank, size, "local", device)[1]
            else:
                own_gpus = len({d for d in plan.devices if d.type == "cuda"}) == size
            with gloo_at(_LOOPBACK):
                worker._join_group(me, None if own_gpus else "gloo", store=store)
        return Peers(rank, size, size, store if size > 1 else None, _LOOPBACK)


def _shed_inheritance() -> None:
    os.setsid()  # the terminal's Ctrl-C is for the owner, who closes the engines
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    forget_multiprocessing_parent()
