"""The main of a local rank's process."""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import signal
import threading
from typing import Any, NamedTuple

import msgspec
import torch
import zmq

from .. import worker
from ..process._stacks import write_stacks_to
from ..process._system import set_title
from ..shm import Arena, ArenaReader
from . import _link
from ._modes import Modes
from ._output import redirect_output
from ._protocol import CLOSE, Plan, Reply, Request
from ._server import Server

_LAST_REPLY_MILLISECONDS = 1000


class Descriptors(NamedTuple):
    requests: int
    direct_replies: int
    other_replies: int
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
    recipe: Any

    def __call__(self, passed: list[int]) -> None:
        fds = Descriptors(*passed)
        _shed_inheritance()
        write_stacks_to(fds.stacks)
        redirect_output(fds[-3:], self.log_levels)
        set_title(f"safeproc-rank{self.rank} {self.plan.name}")
        server = Server(lambda: self._bootstrap(fds.store), self.recipe)
        self.recipe = None
        with Modes.initial().applied():  # not those of the code that forked
            _serve(self.rank, server, fds)
        threading._shutdown()  # type: ignore[attr-defined]  # waits for threads, as an exit does

    def _bootstrap(self, store: int) -> None:
        plan, size = self.plan, self.plan.world_size
        device = plan.devices[self.rank]
        me = worker._become(self.rank, size, self.rank, device, plan.seed, plan.threads or 1)
        worker._publish(me, size)
        if size > 1:
            # NCCL refuses two ranks on one GPU, and all ranks need the same backend.
            one_each = len({d for d in plan.devices if d.type == "cuda"}) == size
            meeting_place = torch._C._distributed_c10d.FileStore(f"/proc/self/fd/{store}", -1)
            with worker._gloo_on("lo"):
                worker._join_group(me, None if one_each else "gloo", store=meeting_place)


def _shed_inheritance() -> None:
    os.setsid()  # the terminal's Ctrl-C is for the owner, who closes the engines
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    process: Any = multiprocessing.process
    process.current_process()._config.pop("daemon", None)  # which would forbid children
    process._children = set()


def _serve(rank: int, server: Server, fds: Descriptors) -> None:
    context = zmq.Context()
    requests = _link.receiver(context, fds.requests)
    lanes = [_link.sender(context, fd) for fd in (fds.other_replies, fds.direct_replies)]
    incoming, outgoing = ArenaReader(fds.owner_arena, rank), Arena(fds.own_arena)
    decode, encode = msgspec.msgpack.Decoder(Request).decode, msgspec.msgpack.Encoder().encode
    action = None
    while action != CLOSE:
        request = decode(_link.receive(requests))
        if not server.is_new(request.id):
            continue
        action = request.action
        frames = _link.from_body(request.body, incoming)
        status, frames = server.handle(request.id, action, request.subject, frames)
        reply = encode(Reply(request.id, rank, status, _link.to_body(frames, outgoing, (0,))))
        _link.send(lanes[request.direct], reply)
        del frames  # an idle rank must not hold on to its last result
    outgoing.close()
    context.destroy(linger=_LAST_REPLY_MILLISECONDS)
