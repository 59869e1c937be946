"""The runtime whose ranks are processes on this machine."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .. import worker
from .._multiprocessing import Inheritance
from ..process import (
    Child,
    StackFile,
    choose_method,
    describe_exit,
    is_stopped,
    memory_file,
    never_started,
    read_at_start,
    start,
    template_for,
)
from ..shm import Arena, ArenaReader, Lease, Segment, empty_pool
from . import _rank
from ._bodies import to_body
from ._output import STREAMS, Relay
from ._plan import Plan, Recipe
from ._protocol import Body
from ._runtime import Death, Watcher

_MAX_RANKS = 1024
_TERM_SECONDS = 1.0
_EXIT_SECONDS = 2.0  # from the end of a rank's connection to the news of its exit

Start = Callable[[int, Sequence[int]], Child]  # a rank, with its descriptors


class LocalRuntime:
    def __init__(self, plan: Plan, method: str, recipe: Recipe) -> None:
        size = plan.world_size
        if size > _MAX_RANKS:
            raise ValueError(f"one machine can run at most {_MAX_RANKS} ranks, not {size}")
        if not plan.hides_devices:
            plan.devices = [worker._pick_device(d, r, size) for r, d in enumerate(plan.devices)]
        if plan.cpus is None and not any(plan.env):
            plan.threads = worker._threads(plan.threads, size)
        self._plan, self._method = plan, _start_method(plan, method)
        self._inherited = recipe if self._method == "fork" else None
        self.needs_recipe = self._method != "fork" or plan.max_restarts > 0
        first = plan.env[0]
        common = {k: v for k, v in first.items() if all(e.get(k, 0) == v for e in plan.env)}
        self._template = template_for(plan.preload, common)
        self._inheritance = Inheritance()
        self._arena: Arena | None = Arena(memory_file("requests"))
        self._reader: ArenaReader | None = ArenaReader(os.dup(self._arena.fd))

    def start(self) -> LocalRanks:
        plan, method, recipe = self._plan, self._method, self._inherited
        # Only the first generation can be a fork: after it, this process has threads.
        self._method, self._inherited = "template" if method == "fork" else method, None
        assert self._arena is not None

        def start_rank(rank: int, fds: Sequence[int]) -> Child:
            # Also for a fork, whose restart needs it.
            inherited, attachments = self._inheritance.dump()
            main, fds = _rank.Rank(rank, plan, recipe, inherited), [*fds, *attachments.fds]
            env, template = plan.env[rank], self._template
            return start(method, main, fds, module=_rank.__name__, env=env, template=template)

        return LocalRanks(plan, start_rank, self._arena.fd)

    def reduce_for_start(self, obj: Any) -> Any:
        return self._inheritance.reduce(obj)

    def store(self, frames: Sequence[Any]) -> tuple[Body, object]:
        reader, body = self._reader, to_body(frames, self._arena)
        return body, Lease(reader, body) if reader and type(body) is Segment else None

    def close(self) -> None:
        if self._arena is not None:
            self._arena.close()
        self._arena = self._reader = None
        self._inheritance = Inheritance()
        self._template = template_for((), {})
        empty_pool()


def _start_method(plan: Plan, method: str) -> str:
    names = {name for env in plan.env for name, v in env.items() if os.environ.get(name) != v}
    if method == "auto":
        # A restart is quick only if the template is warm. A fork has done its imports already.
        unloaded = any(module not in sys.modules for module in plan.preload)
        return "template" if plan.max_restarts or names or unloaded else choose_method(method)
    if method == "fork" and (too_late := sorted(filter(read_at_start, names))):
        raise ValueError(
            f"a fork cannot take {', '.join(too_late)} from env, since this process has loaded the "
            "libraries that read them; leave start_method out"
        )
    if method == "fork" and names:
        text = "a fork gets %s from env, but modules that it inherits have read their values"
        logging.getLogger("safeproc").warning(text, ", ".join(sorted(names)))
    return choose_method(method)


class LocalRanks:
    def __init__(self, plan: Plan, start_rank: Start, arena: int) -> None:
        self._children: list[Child] = []
        self._stack_files: list[tuple[StackFile, int]] = []  # each with its pipe of requests
        self._connections: list[tuple[int, int, ArenaReader]] = []
        self._stopping = threading.RLock()  # any thread may ask for stacks meanwhile
        self._resources = contextlib.ExitStack()
        try:
            with contextlib.ExitStack() as until_started:
                store = _closed_by(until_started, _rank.new_store())
                outputs = [
                    self._start_one(rank, start_rank, arena, store, until_started)
                    for rank in range(plan.world_size)
                ]
                # Its thread starts only now, after the last fork.
                labels = map(plan.label, range(plan.world_size))
                relay = Relay([[*map(os.dup, fds)] for fds in outputs], [*labels])
                self._resources.callback(relay.close)
        except BaseException:
            self.stop()
            raise

    def _start_one(
        self, rank: int, start_rank: Start, arena: int, store: int, outputs: contextlib.ExitStack
    ) -> list[int]:
        """Gives the pipes of the rank's output.

        This process closes the rank's ends at once, or the next rank would inherit them.
        """
        with contextlib.ExitStack() as theirs:

            def pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> list[int]:
                return [*map(_closed_by, (reader, writer), os.pipe())]

            replies_arena = ArenaReader(memory_file("replies"))
            stacks = _closed_by(self._resources, memory_file("stacks"))
            requests = pipe(self._resources, self._resources)  # with a reader, a write never fails
            self._stack_files.append((StackFile(stacks), requests[1]))
            os.set_blocking(requests[1], False)
            commands, replies = pipe(theirs, self._resources), pipe(self._resources, theirs)
            readers, writers = zip(*(pipe(outputs, theirs) for _ in STREAMS), strict=True)
            shared = arena, replies_arena.fd, store, stacks, requests[0]
            fds = _rank.Descriptors(commands[0], replies[1], *shared, *writers)
            self._children.append(start_rank(rank, fds))
        self._connections.append((replies[0], commands[1], replies_arena))
        return list(readers)

    @property
    def pids(self) -> list[int | None]:
        return [child.pid for child in self._children]

    def watch(self, watcher: Watcher) -> None:
        for rank, child in enumerate(self._children):
            watcher.lost_when(rank, child.fileno(), functools.partial(_has_ended, child))
            watcher.connected(rank, *self._connections[rank])

    def explain(self, rank: int) -> Death:
        child = self._children[rank]
        child.wait(_EXIT_SECONDS, until=lambda: child.exitcode is not None)
        if child.exitcode is None:
            account = "has closed its connection, as it does by exec"
        elif child.pid is None:
            account = f"never started: {never_started()}"
        else:
            account = describe_exit(child.exitcode)
        crash = self._stack_files[rank][0].crash_report()
        return Death(rank, child.pid, child.exitcode, f"{account}\n{crash}".rstrip())

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        with self._stopping:
            children, files = self._children, self._stack_files
            if not files:
                return ["(no stack: the process is gone)"] * len(ranks)
            pids = {rank: children[rank].pid for rank in ranks}
            asked = {r: files[r][0].ask(pid, files[r][1]) for r, pid in pids.items() if pid}
            return [asked[r]() if r in asked else f"(no process: {never_started()})" for r in ranks]

    def is_stopped(self, rank: int) -> bool:
        pid = self._children[rank].pid
        return pid is not None and is_stopped(pid)

    def stop(self, seconds_left: Callable[[], float] | None = None) -> None:
        # The wait is short, as a signal handler that closes may have interrupted the holder.
        held = self._stopping.acquire(timeout=1)
        self._stack_files, self._connections = [], []
        if held:
            self._stopping.release()
        with self._resources, contextlib.ExitStack() as ends:
            for child in self._children:
                ends.callback(child.close)
            if seconds_left is not None:
                self._wait_for_exits(seconds_left)
                for child in self._children:
                    child.signal(signal.SIGTERM)
                deadline = time.monotonic() + _TERM_SECONDS
                self._wait_for_exits(lambda: deadline - time.monotonic())
            for child in self._children:
                child.signal(signal.SIGKILL)

    def _wait_for_exits(self, seconds_left: Callable[[], float]) -> None:
        for child in self._children:
            while (left := seconds_left()) > 0 and not child.wait(min(left, 0.1)):
                pass


def _closed_by(stack: contextlib.ExitStack, fd: int) -> int:
    stack.callback(os.close, fd)
    return fd


def _has_ended(child: Child) -> bool:
    child.poll()
    return child.exitcode is not None
