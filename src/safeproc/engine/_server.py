"""A rank's side of the protocol, on any runtime."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import importlib
import inspect
import logging
import types
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any

from ..process import usable_cpus
from ._batching import Batches
from ._link import Link
from ._modes import with_own_modes
from ._plan import Plan, Recipe
from ._protocol import (
    BUILD,
    CALL,
    CANCEL,
    CLEANING,
    CLOSE,
    CREDIT,
    DEFERRED,
    OPEN,
    PAUSE,
    RESUME,
    RUN,
    TAKEN,
    VALUE,
    Command,
    Reply,
)
from ._request import batched_methods, is_batched
from ._scheduler import Scheduler
from ._setup import Peers
from ._streams import AsyncStream, Stream, SyncStream


class Server:
    """`prepare` bootstraps the rank. A fork has its `recipe` already; others get it with BUILD."""

    def __init__(
        self, link: Link, plan: Plan, prepare: Callable[[], Peers], recipe: Recipe | None = None
    ) -> None:
        self._link, self._plan, self._prepare, self._recipe = link, plan, prepare, recipe
        self._scheduler = Scheduler(link, plan.max_concurrency)
        self._engine: Any = None
        self._batches = Batches(link, {}, None)
        self._streams: dict[int, Stream] = {}
        self._unanswered: dict[int, Any] = {}  # by id, a task or a future
        self._commands: collections.deque[Command] = collections.deque()
        self._shared_received = self._shared_handled = 0
        self._close: Command | None = None

    def run(self) -> None:
        self._scheduler.run(self._serve())

    async def _serve(self) -> None:
        while self._close is None or self._batches.requests or self._batches.in_lockstep():
            if self._batches.methods:
                await self._take_turn()
            elif self._commands:
                await self._handle(self._commands.popleft())
            else:
                await self._scheduler.wait_for_commands()
                self._receive()
        try:
            await self._clean_up(self._close)
        except BaseException as error:
            self._link.send(self._link.failure(self._close, error))
        else:
            self._link.send(Reply(self._close.id, VALUE))

    async def _take_turn(self) -> None:
        """Commands, and then a step. In lockstep, only the commands that every rank has."""
        batches, commands = self._batches, self._commands
        if batches.in_lockstep():
            self._receive()
            agreed = batches.agree(self._shared_received)
            while commands and not (commands[0].shared and self._shared_handled >= agreed):
                await self._handle(commands.popleft())
            batches.step(shared=True)
        else:
            if not commands and not batches.can_step_alone():
                await self._scheduler.wait_for_commands()
            self._receive()
            while commands and not batches.in_lockstep():
                await self._handle(commands.popleft())
        batches.step(shared=False)
        await self._scheduler.let_run()

    def _receive(self) -> None:
        for command in self._link.receive():
            self._commands.append(command)
            self._shared_received += command.shared

    async def _handle(self, command: Command) -> None:
        self._shared_handled += command.shared
        action = command.action
        if action not in (CALL, OPEN, RUN, BUILD):
            await self._control(command)
        elif action != RUN and command.method in self._batches.methods:
            self._batches.add(command)
        else:
            try:
                await self._begin(command)
            except BaseException as error:
                self._link.send(self._link.failure(command, error))
        if self._scheduler.overlaps:
            await self._scheduler.let_run()

    async def _begin(self, command: Command) -> None:
        if command.action == BUILD:
            self._answer(command, self._build(command))
        elif command.action == RUN:
            function, args = self._link.arguments(command)
            self._answer(command, function(*args))
        elif command.action == OPEN:
            await self._open(command, self._invoke(command))
        elif self._scheduler.overlaps and inspect.iscoroutinefunction(self._method(command)):
            # Its arguments stay with the owner, within that limit, until it has a slot.
            command.report_taken = True
            await self._start_task(command, functools.partial(self._invoke, command))
        elif inspect.iscoroutine(value := self._invoke(command)) or asyncio.isfuture(value):
            await self._start_task(command, lambda: value)
        else:
            self._answer(command, value)

    def _method(self, command: Command) -> Any:
        return getattr(self._engine, command.method)

    def _invoke(self, command: Command) -> Any:
        args, kwargs = self._link.arguments(command)
        method = getattr(self._engine, command.method)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if is_batched(method):
                text = "@batched must be on an ordinary method of the engine's own class"
                raise TypeError(f"{command.method} ran as a plain call: {text}") from error
            raise

    def _answer(self, command: Command, value: Any) -> None:
        if isinstance(value, Future):
            self._link.send(Reply(command.id, TAKEN))
            self._defer(command, answered := Future[None]())
            value.add_done_callback(functools.partial(self._answer_later, command, answered))
        elif type(value) in (types.GeneratorType, types.AsyncGeneratorType):
            raise TypeError(f"{command.method} gives a generator, so use stream or astream")
        else:
            self._link.send(self._link.reply(command, value))

    def _answer_later(self, command: Command, answered: Future[None], done: Future[Any]) -> None:
        """Runs on the thread that finished the future, since the rank's own may be in a call."""
        try:
            reply = self._link.reply(command, done.result())
        except BaseException as error:
            exits = isinstance(error, SystemExit)  # which would end only this thread
            reply = self._link.failure(command, RuntimeError(repr(error)) if exits else error)
        self._link.send(reply)
        answered.set_result(None)

    def _defer(self, command: Command, answered: Any) -> None:
        self._track(command.id, answered)
        if not command.shared:
            self._link.send(Reply(command.id, DEFERRED))

    def _track(self, id: int, work: Any) -> None:
        """A close waits for this task or future."""

        def forget(_: object) -> None:
            if self._unanswered.get(id) is work:
                self._unanswered.pop(id, None)

        self._unanswered[id] = work
        work.add_done_callback(forget)

    async def _start_task(self, command: Command, begin: Callable[[], Any]) -> None:
        scheduler = self._scheduler

        async def run() -> None:
            try:
                async with scheduler.slots:
                    value = await begin()
                self._answer(command, value)
            except BaseException as error:
                self._link.send(self._link.failure(command, error))

        if scheduler.overlaps:
            self._defer(command, scheduler.loop.create_task(with_own_modes(run)))
        else:
            await scheduler.wait_for(scheduler.loop.create_task(run()))

    async def _open(self, command: Command, source: Any) -> None:
        stream: Stream
        if inspect.iscoroutine(source):
            source.close()
            raise TypeError(f"{command.method} gives one result, so use call or acall")
        if isinstance(source, AsyncIterator):
            stream = AsyncStream(self._link, command, source, self._scheduler)
        else:
            stream = SyncStream(self._link, command, source)
        self._streams[command.id] = stream
        stream.on_end = functools.partial(self._streams.pop, command.id, None)
        await stream.produce(command.count)

    async def _control(self, command: Command) -> None:
        action, batches = command.action, self._batches
        request, stream = batches.requests.get(command.id), self._streams.get(command.id)
        if action == CREDIT and request:
            batches.give_credit(request, command.count)
        elif action == CREDIT and stream:
            await stream.produce(command.count)
        elif action == CANCEL and request:
            batches.cancel(request)
        elif action == CANCEL and stream:
            if self._scheduler.overlaps:  # its clean-up may wait for a later command
                self._track(command.id, self._scheduler.loop.create_task(_close_or_log(stream)))
            else:
                await _close_or_log(stream)
        elif action == CANCEL:
            if isinstance(work := self._unanswered.pop(command.id, None), asyncio.Task):
                work.cancel()
        elif action in (PAUSE, RESUME):
            batches.paused = action == PAUSE
        elif action == CLOSE:
            self._close, batches.paused = command, False
            batches.cancel_streams()

    def _build(self, command: Command) -> list[str]:
        """Gives the names of the batched methods."""
        peers = self._prepare()
        for module in self._plan.preload:
            importlib.import_module(module)
        initializer, factory, args, kwargs = self._recipe or self._link.arguments(command)
        self._recipe = None
        if initializer is not None:
            initializer()
        self._engine = factory(*args, **kwargs)
        names = batched_methods(self._engine)
        methods = {name: getattr(self._engine, name) for name in names}
        self._batches = Batches(self._link, methods, peers.group_for_batches(names))
        has_own_core = self._plan.cpus is not None or peers.on_host <= usable_cpus()
        self._link.stay_awake_between_calls(has_own_core)
        return names

    async def _clean_up(self, command: Command) -> None:
        scheduler = self._scheduler
        while unanswered := list(self._unanswered.values()):
            await scheduler.wait_for(asyncio.wrap_future(unanswered[0], loop=scheduler.loop))
        self._link.send(Reply(command.id, CLEANING))
        engine, self._engine, self._batches = self._engine, None, Batches(self._link, {}, None)
        async with contextlib.AsyncExitStack() as steps:  # each runs, even if another raises
            if callable(close := getattr(engine, "close", None)):
                steps.push_async_callback(self._complete, close)
            for stream in list(self._streams.values()):
                steps.push_async_callback(stream.close)

    async def _complete(self, method: Callable[[], Any]) -> None:
        if inspect.iscoroutine(result := method()):
            await self._scheduler.wait_for(task := self._scheduler.loop.create_task(result))
            task.result()


async def _close_or_log(stream: Stream) -> None:
    try:
        await stream.close()
    except Exception:
        logging.getLogger("safeproc").warning("a stream's clean-up failed", exc_info=True)
