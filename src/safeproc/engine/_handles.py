"""What `launch` returns: handles through which to call all ranks, or one."""

from __future__ import annotations

import asyncio
import atexit
import collections
import contextlib
import copy
import dataclasses
import logging
import operator
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any

from ..broadcast._call import seconds_of
from ..codec._pickling import dump
from ..errors import DeadlineError, RemoteError
from ._ledger import END, NEVER, Call, Health
from ._protocol import CALL, NEXT, OPEN, RUN
from ._supervisor import Supervisor

CLOSE_SECONDS = 5.0

_STREAM_WINDOW = 2  # items that a stream's producer may be ahead


class _Ownership:
    """The engines close when the last handle, stream or future that holds this is gone."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        weakref.finalize(self, supervisor.request_close, CLOSE_SECONDS)
        atexit.register(supervisor.close_at_exit, CLOSE_SECONDS)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class EngineHandle:
    """Calls methods on one rank, giving its value, or on all, giving a list in rank order."""

    _ownership: _Ownership
    _ranks: Sequence[int]
    _single: bool
    _timeout: float = NEVER

    def __repr__(self) -> str:
        return f"<{self._ownership.supervisor.plan.name} ranks {list(self._ranks)}>"

    def __reduce__(self) -> Any:
        raise TypeError("engines can be used only by the process that launched them")

    def options(self, *, timeout: float | None) -> Any:
        """The same handle with a deadline, in seconds, for each call and each item of a stream."""
        return dataclasses.replace(self, _timeout=NEVER if timeout is None else seconds_of(timeout))

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        supervisor = self._ownership.supervisor
        return supervisor.run(self._new_call(method), CALL, method, dump((args, kwargs)))

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Send the call now. The arguments may change as soon as this returns."""
        supervisor = self._ownership.supervisor
        call = self._new_call(method)
        call.owner = self._ownership
        return supervisor.submit(call, CALL, method, dump((args, kwargs)))

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.wrap_future(self.submit(method, *args, **kwargs))

    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """The items of a generator method. Leaving the loop closes the generator in the worker."""
        with contextlib.closing(self._steps(method, args, kwargs)) as steps:
            next(steps).result()
            for step in steps:
                if (item := self._item(method, step.result())) is END:
                    return
                yield item

    async def astream(self, method: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        with contextlib.closing(self._steps(method, args, kwargs)) as steps:
            await asyncio.wrap_future(next(steps))
            for step in steps:
                if (item := self._item(method, await asyncio.wrap_future(step))) is END:
                    return
                yield item

    def health(self, *, stall_after: float = 30.0) -> Any:
        """A `Health` for each rank, without asking the ranks.

        A rank is stalled if it is stopped, is past a call's deadline, or has owed a reply for more
        than `stall_after` seconds.
        """
        supervisor = self._ownership.supervisor
        return self._shaped([supervisor.health(rank, stall_after) for rank in self._ranks])

    def stacks(self) -> Any:
        """Each rank's Python stacks as text, also while it is stuck or holds the GIL."""
        self._ownership.supervisor.check_open()
        return self._shaped(self._ownership.supervisor.crew.stacks(self._ranks))

    def _only(self, rank: int) -> EngineHandle:
        return EngineHandle(self._ownership, (rank,), True, self._timeout)

    def _run(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run one of safeproc's own functions in the ranks, in turn with the calls."""
        call = self._new_call(function.__name__)
        return self._ownership.supervisor.submit(call, RUN, "", dump((function, args)))

    def _shaped(self, values: list[str] | list[Health]) -> Any:
        return values[0] if self._single else values

    def _new_call(self, method: str) -> Call:
        if type(method) is not str:
            raise TypeError(f"give the method's name as a string, not {method!r}")
        if self._timeout == NEVER:
            return Call(method, self._ranks, self._single, NEVER)
        if self._timeout <= 0:
            raise DeadlineError(f"{method} was not sent: its deadline had passed", self._ranks)
        return Call(method, self._ranks, self._single, time.monotonic() + self._timeout)

    def _steps(self, method: str, args: Any, kwargs: Any) -> Generator[Future[Any], None, None]:
        """Futures for the opening and then for each item.

        Each item is a request of its own. So all ranks interleave streams and calls in the same
        way, as their collectives need, and a producer waits for its consumer.
        """
        supervisor = self._ownership.supervisor
        deaths_before = len(supervisor.deaths)
        opening = self._new_call(method)
        try:
            ahead = collections.deque(
                [(opening, supervisor.submit(opening, OPEN, method, dump((args, kwargs))))]
            )
            while True:
                while len(ahead) < _STREAM_WINDOW and len(supervisor.deaths) == deaths_before:
                    call = Call(method, self._ranks, self._single, NEVER)
                    future = supervisor.submit(call, NEXT, opening.id)
                    if len(supervisor.deaths) == deaths_before:  # or a new rank may answer it
                        ahead.append((call, future))
                if not ahead:
                    raise copy.copy(supervisor.deaths[deaths_before])
                call, future = ahead.popleft()
                supervisor.set_deadline(call, time.monotonic() + self._timeout)
                yield future
        finally:
            supervisor.drop_stream(self._ranks, opening.id)

    def _item(self, method: str, value: Any) -> Any:
        ended = [] if self._single else [rank for rank, v in enumerate(value) if v is END]
        if 0 < len(ended) < len(self._ranks):
            raise RemoteError(f"{method} ended on ranks {ended}, but not on the others", ended[0])
        return END if ended else value


class EngineGroup(EngineHandle):
    """All ranks of one `launch`. `engines[rank]` is one of them."""

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: int) -> EngineHandle:
        if not -len(self) <= operator.index(rank) < len(self):
            raise IndexError(f"there is no rank {rank} in a world of {len(self)}")
        return self._only(self._ranks[rank])

    @property
    def pids(self) -> list[Any]:
        return self._ownership.supervisor.crew.pids

    def restart(self) -> None:
        """End all ranks and build them anew, as a death does. It counts towards `max_restarts`.

        It returns at once, and later calls wait. During a restart it does nothing.
        """
        self._ownership.supervisor.request_restart()

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Give the engines `timeout` seconds to finish and to run their `close`, then end them.

        Nothing is left afterwards. If an engine's own clean-up failed, that is raised.
        A future's callback, or a signal handler that has interrupted a call, only begins all this.
        """
        supervisor = self._ownership.supervisor
        error = supervisor.close(seconds_of(NEVER if timeout is None else timeout))
        if supervisor.ended.is_set():
            atexit.unregister(supervisor.close_at_exit)
        if error is not None:
            raise error

    def __enter__(self) -> EngineGroup:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close(1.0 if isinstance(error, KeyboardInterrupt) else CLOSE_SECONDS)
        except Exception as second:
            if error is None:
                raise
            logging.getLogger("safeproc").warning("%s", second)  # the first error matters more


def group_of(supervisor: Supervisor) -> EngineGroup:
    return EngineGroup(_Ownership(supervisor), supervisor.ranks, False)
