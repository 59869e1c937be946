"""A rank's open generators. They take turns on one thread, but each must feel alone on it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from ._link import Link
from ._modes import Modes, with_own_modes
from ._protocol import DROPPED, ITEM, VALUE, Command, Reply
from ._scheduler import Scheduler

_EXHAUSTED = object()


class Stream:
    """Sends items as far as the reader's credit goes, and then one end."""

    def __init__(self, link: Link, command: Command) -> None:
        self._link, self._command = link, command
        self._sent = 0
        self.ended = False
        self.on_end: Callable[[], object] = lambda: None

    async def produce(self, credit: int) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        """Raises what the generator's clean-up raises."""
        raise NotImplementedError

    def _send(self, item: Any) -> None:
        if item is _EXHAUSTED:
            self._end(Reply(self._command.id, VALUE))
        elif (reply := self._link.reply(self._command, item, ITEM)).status == ITEM:
            self._sent += 1
            self._link.send(reply)
        else:
            self._end(reply)

    def _end(self, reply: Reply | None = None) -> None:
        if not self.ended:
            self.ended = True
            self.on_end()
            self._link.send(reply or Reply(self._command.id, DROPPED))


class SyncStream(Stream):
    """A generator that yields inside `with torch.no_grad()` keeps that mode to itself."""

    def __init__(self, link: Link, command: Command, source: Iterable[Any]) -> None:
        super().__init__(link, command)
        self._items, self._modes = iter(source), Modes.current()

    async def produce(self, credit: int) -> None:
        while self._sent < credit and not self.ended:
            try:
                with self._modes.applied():
                    item = next(self._items, _EXHAUSTED)
                    self._modes = Modes.current()
            except BaseException as error:
                self._end(self._link.failure(self._command, error))
            else:
                self._send(item)

    async def close(self) -> None:
        self._end()
        with self._modes.applied():
            if hasattr(self._items, "close"):
                self._items.close()


class AsyncStream(Stream):
    """All its items come from one task, as context variables and cancel scopes need."""

    def __init__(
        self, link: Link, command: Command, source: AsyncIterator[Any], scheduler: Scheduler
    ) -> None:
        super().__init__(link, command)
        self._items, self._scheduler = source, scheduler
        self._credit, self._has_credit = 0, asyncio.Event()
        self._caught_up = scheduler.loop.create_future()
        self.task = scheduler.loop.create_task(with_own_modes(self._work))

    async def produce(self, credit: int) -> None:
        self._credit, self._caught_up = credit, self._scheduler.loop.create_future()
        self._has_credit.set()
        await self._scheduler.let_run(self._caught_up, self.task)

    async def close(self) -> None:
        if not self.ended:
            self._end()
            self.task.cancel()
        await self._scheduler.wait_for(self.task)
        if not self.task.cancelled():
            self.task.result()

    async def _work(self) -> None:
        try:
            while not self.ended:
                if self._sent < self._credit:
                    async with self._scheduler.slots:
                        item = await anext(self._items, _EXHAUSTED)
                    if not self.ended:
                        self._send(item)
                else:
                    self._has_credit.clear()
                    self._caught_up.cancel()
                    await self._has_credit.wait()
        except BaseException as error:
            if self.ended:
                raise
            self._end(self._link.failure(self._command, error))
        finally:
            if hasattr(self._items, "aclose"):
                await self._items.aclose()
