"""A rank's open generators. They take turns on one thread, but each must feel alone on it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from ._modes import Modes

EXHAUSTED_MARK = object()


class Stream:
    """A generator that yields inside `with torch.no_grad()` keeps that mode to itself."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._items = iter(source)
        self._modes = Modes.current()

    def next(self) -> Any:
        with self._modes.applied():
            item = next(self._items, EXHAUSTED_MARK)
            self._modes = Modes.current()
        return item

    def close(self) -> None:
        with self._modes.applied():
            getattr(self._items, "close", bool)()


class AsyncSource:
    """All steps run in one task, as context variables and cancel scopes need."""

    def __init__(self, items: AsyncIterator[Any], loop: asyncio.AbstractEventLoop) -> None:
        self._items, self._loop = items, loop
        self._steps: asyncio.Queue[tuple[Any, asyncio.Future[Any]]] = asyncio.Queue()
        self._task = loop.create_task(self._work())

    def __iter__(self) -> AsyncSource:
        return self

    def __next__(self) -> Any:
        return self._run(anext(self._items, EXHAUSTED_MARK))

    def close(self) -> None:
        try:
            if hasattr(self._items, "aclose"):
                self._run(self._items.aclose())
        finally:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)

    def _run(self, step: Any) -> Any:
        outcome = self._loop.create_future()
        self._steps.put_nowait((step, outcome))
        either = asyncio.wait([outcome, self._task], return_when=asyncio.FIRST_COMPLETED)
        self._loop.run_until_complete(either)
        return (outcome if outcome.done() else self._task).result()

    async def _work(self) -> None:
        while True:
            step, outcome = await self._steps.get()
            try:
                outcome.set_result(await step)
            except Exception as error:
                outcome.set_exception(error)
