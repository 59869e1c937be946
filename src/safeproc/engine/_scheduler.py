"""How a rank waits, with or without a running event loop.

The server is written once, as a coroutine. With `max_concurrency=1` it never suspends, and the loop
runs only inside an async method. Above 1, the server is a task among the engine's own.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Coroutine
from typing import Any

from ._link import Link


class Scheduler:
    def __init__(self, link: Link, max_concurrency: int) -> None:
        self._link = link
        self.overlaps = max_concurrency > 1
        self.slots = asyncio.Semaphore(max_concurrency)

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def run(self, server: Coroutine[Any, Any, None]) -> None:
        if self.overlaps:
            self.loop.run_until_complete(server)
        else:
            with contextlib.suppress(StopIteration):
                server.send(None)

    async def wait_for_commands(self) -> None:
        if not self.overlaps:
            self._link.wait()
            return
        readable = asyncio.Event()
        self.loop.add_reader(self._link.fd, readable.set)
        try:
            await readable.wait()
        finally:
            self.loop.remove_reader(self._link.fd)

    async def wait_for(self, *futures: asyncio.Future[Any]) -> None:
        """Until the first of them is done."""
        waiting = asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self.overlaps:
            await waiting
        else:
            self.loop.run_until_complete(waiting)

    async def let_run(self, *futures: asyncio.Future[Any]) -> None:
        """Work that was just begun gets its turn before the next command, and may overlap it."""
        if self.overlaps:
            await asyncio.sleep(0)
        elif futures:
            await self.wait_for(*futures)
