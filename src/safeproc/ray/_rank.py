"""The actor that is one rank of `launch(runtime="ray")`, and how to look at it from its node.

Ray loads this before it assigns devices, so torch is imported later.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from typing import TYPE_CHECKING, Any

from ..process._keeper import birth_time
from ..process._stacks import StackFile, write_stacks_to
from . import _meeting
from ._extra import import_ray
from ._hook import prepare_process
from ._meeting import Meeting, Node
from ._payloads import agree_with_rays_pickler, from_message, to_message
from ._resources import bootstrap_actor

if TYPE_CHECKING:
    from ..engine._protocol import Plan


@dataclasses.dataclass(frozen=True)
class Place:
    node: Node
    pid: int
    birth: int | None
    stack_path: str
    port: int  # of the meeting, on rank 0

    def is_running(self) -> bool:
        return birth_time(self.pid) == self.birth

    def stacks(self) -> str:
        with open(self.stack_path, "rb") as file:
            pid = self.pid if self.is_running() else None
            return StackFile(file.fileno()).ask(pid, functools.partial(os.kill, self.pid))()

    def crash_report(self) -> str:
        with open(self.stack_path, "rb") as file:
            return StackFile(file.fileno()).crash_report()


class EngineRank:
    def __init__(self, name: str, rank: int, log_levels: dict[str, int]) -> None:
        self._name, self._rank = name, rank
        prepare_process()
        agree_with_rays_pickler()
        logging.basicConfig()  # to stderr, which Ray passes on to the driver
        for logger, level in log_levels.items():
            logging.getLogger(logger).setLevel(level)

    def __repr__(self) -> str:
        """Ray marks the actor's output with this."""
        return f"{self._name} rank {self._rank}"

    def arrive(self, hosting: bool) -> Place:
        context, pid = import_ray().get_runtime_context(), os.getpid()
        # Beside Ray's own logs, since it has to outlast a crash.
        logs = os.path.join(context.get_temp_dir(), context.get_session_name(), "logs")
        path = os.path.join(logs, f"safeproc-stacks-{context.get_worker_id()}.txt")
        write_stacks_to(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        self._node = _meeting.this_node()
        port = _meeting.listen(self._node) if hosting else 0
        return Place(self._node, pid, birth_time(pid), path, port)

    def prepare(self, plan: Plan, meeting: Meeting) -> None:
        from ..engine._server import Server

        self._server = Server(functools.partial(self._bootstrap, plan, meeting))

    def _bootstrap(self, plan: Plan, meeting: Meeting) -> None:
        from .. import worker

        me = bootstrap_actor(plan.devices[self._rank], plan.threads)
        if plan.world_size > 1:
            _meeting.join(meeting, self._rank, self._node)
        else:
            worker._become(0, 1, 0, me.device, plan.seed, me.threads)

    def handle(self, message: Any) -> Any:
        (id, action, subject), frames = from_message(message)
        if not self._server.is_new(id):
            return None
        status, frames = self._server.handle(id, action, subject, frames)
        return to_message((id, self._rank, status), frames)
