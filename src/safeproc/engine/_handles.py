"""What `launch` returns: handles through which to call all ranks, or one."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import logging
import operator
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, SupportsIndex, TypeVar

import torch

from ..broadcast import _seconds_of as seconds_of
from ..codec import _dump as dump
from ..errors import DeadlineError
from ..tensors import _Device as Device, _resolve_device as resolve_device
from ._call import NEVER, Call
from ._client import CLOSE_SECONDS, Client
from ._protocol import ALL_RANKS, CALL, OPEN, RUN
from ._receivers import END, CallFuture, FutureReceiver, TaskReceiver, ThreadReceiver
from ._records import Health, Stats

Handle = TypeVar("Handle", bound="EngineHandle")


class _Keep(enum.Enum):
    AS_IT_IS = enum.auto()

    def __repr__(self) -> str:
        return "..."


@dataclasses.dataclass
class Restoring:
    """Marks the handle that `on_restart` gets. The generation is 0 once that has returned."""

    generation: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class EngineHandle:
    """Calls methods on one rank, giving its value, or on all, giving a list in rank order."""

    _client: Client
    _ranks: Sequence[int]
    _single: bool
    _timeout: float = NEVER
    _reply: int = ALL_RANKS
    _restoring: Restoring | None = None
    _device: torch.device | None = None

    def __repr__(self) -> str:
        return f"<{self._client.plan.name} ranks {list(self._ranks)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("engines can be used only by the process that launched them")

    def options(
        self: Handle,
        *,
        timeout: float | datetime.timedelta | _Keep | None = _Keep.AS_IT_IS,
        reply: SupportsIndex | _Keep | None = _Keep.AS_IT_IS,
        device: Device | _Keep | None = _Keep.AS_IT_IS,
    ) -> Handle:
        """The same handle with other settings. None takes a setting away.

        `timeout` is a deadline in seconds, for each call and each item of a stream. With `reply`,
        all ranks run a call, and only that rank's value comes back. The tensors of a result
        land on `device`; without it, a GPU's land on this process's current GPU.
        """
        changes: dict[str, Any] = {}
        if not isinstance(timeout, _Keep):
            changes["_timeout"] = NEVER if timeout is None else seconds_of(timeout)
        if not isinstance(reply, _Keep):
            changes["_reply"] = ALL_RANKS if reply is None else self._replying_rank(reply)
        if not isinstance(device, _Keep):
            changes["_device"] = None if device is None else resolve_device(device)
        return dataclasses.replace(self, **changes)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._new_call(CALL, method), (self._dump((args, kwargs)),))

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Send the call, or wait for room for it. The arguments may change once this returns."""
        return self._submit(self._new_call(CALL, method), self._dump((args, kwargs)))

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        call, client = self._new_call(CALL, method), self._client
        receiver = TaskReceiver(call, self._single, client.driver.results)
        try:
            client.send(call, receiver, (self._dump((args, kwargs)),))
            return await receiver.get()
        finally:
            client.leave(call, receiver)

    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """The items of a generator or batched method. Leaving the loop ends it in the ranks."""
        call, read = self._new_call(OPEN, method), 0
        receiver = ThreadReceiver(call, self._single)
        try:
            self._client.send(call, receiver, (self._dump((args, kwargs)),))
            while (item := receiver.get()) is not END:
                yield item
                self._note_read(call, read := read + 1)
        finally:
            self._client.leave(call, receiver)

    async def astream(self, method: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        call, read = self._new_call(OPEN, method), 0
        receiver = TaskReceiver(call, self._single, self._client.driver.results)
        try:
            self._client.send(call, receiver, (self._dump((args, kwargs)),))
            while (item := await receiver.get()) is not END:
                yield item
                self._note_read(call, read := read + 1)
        finally:
            self._client.leave(call, receiver)

    def health(self, *, stall_after: float = 30.0) -> Health:
        """The rank's state, without asking it.

        A rank is stalled if it is stopped, is past a call's deadline, or has owed a reply for more
        than `stall_after` seconds.
        """
        return self._health(stall_after)[0]

    def stacks(self) -> str:
        """The rank's Python stacks as text, also while it is stuck or holds the GIL."""
        return self._stacks()[0]

    def stats(self) -> Stats:
        """Counts for the whole launch, without asking the ranks."""
        self._client.check_process()
        driver = self._client.driver
        return driver.ask(driver.supervisor.stats)

    def _health(self, stall_after: float) -> list[Health]:
        self._client.check_process()
        driver, limit = self._client.driver, seconds_of(stall_after)
        ranks = driver.ranks
        facts = [(rank, ranks.pids[rank], ranks.is_stopped(rank)) for rank in self._ranks]
        health = driver.supervisor.health
        return driver.ask(lambda: [health(*each, limit, time.monotonic()) for each in facts])

    def _stacks(self) -> list[str]:
        self._client.check_open()
        return self._client.driver.ranks.stacks(self._ranks)

    def _dump(self, arguments: Any) -> Any:
        return dump(arguments, None, False, self._client.ranks_lack_main)

    def _only(self, rank: int) -> EngineHandle:
        settings = self._timeout, ALL_RANKS, self._restoring, self._device
        return EngineHandle(self._client, (rank,), True, *settings)

    def _run(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run one of safeproc's own functions in the ranks, in turn with the calls."""
        return self._submit(self._new_call(RUN, function.__name__), self._dump((function, args)))

    def _replying_rank(self, reply: SupportsIndex) -> int:
        if isinstance(reply, bool) or not hasattr(reply, "__index__"):
            raise TypeError(f"reply must be a rank's number, not {reply!r}")
        rank = operator.index(reply)
        rank += self._client.plan.world_size * (rank < 0)
        if rank not in self._ranks:
            raise ValueError(f"reply={reply} is not one of the ranks of {self!r}")
        return ALL_RANKS if self._single else rank

    def _new_call(self, action: int, method: str) -> Call:
        if type(method) is not str or not (method.isascii() or method.isprintable()):
            raise TypeError(f"give the method's name as a string of plain text, not {method!r}")
        batched = action != RUN and method in self._client.batched
        call = Call(action, method, self._ranks, self._reply, batched)
        call.device = self._device
        if self._timeout != NEVER:
            if self._timeout <= 0:
                raise DeadlineError(f"{method} was not sent: its deadline had passed", self._ranks)
            call.deadline = time.monotonic() + self._timeout
        if self._restoring is not None:
            call.generation = self._restoring.generation
        return call

    def _call(self, call: Call, arguments: Sequence[Any]) -> Any:
        receiver = ThreadReceiver(call, self._single)
        try:
            self._client.send(call, receiver, arguments)
            return receiver.get()
        finally:
            self._client.leave(call, receiver)

    def _submit(self, call: Call, frames: Any) -> Future[Any]:
        client, driver = self._client, self._client.driver
        future = CallFuture(functools.partial(driver.cancel_unless_running, call), driver.callbacks)
        receiver = FutureReceiver(call, self._single, future, driver.results)
        receiver.owner = client
        try:
            if not client.send(call, receiver, (frames,)) and (error := receiver.admission.get()):
                raise error
        except BaseException:
            client.leave(call, receiver)
            raise
        return future

    def _note_read(self, call: Call, read: int) -> None:
        if self._timeout != NEVER or read % call.credit_step == 0:
            self._client.note_read(call, read, time.monotonic() + self._timeout)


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
        return self._client.driver.ranks.pids

    def map(self, method: str, arguments: Iterable[Any], /) -> Any:
        """Like `call`, but each rank gets its own one of `arguments`, and none of the others."""
        if isinstance(arguments, str | bytes | Mapping) or not isinstance(arguments, Iterable):
            raise TypeError(f"map takes a list of one argument for each rank, not {arguments!r}")
        each = list(arguments)
        if len(each) != len(self):
            raise ValueError(f"{len(each)} arguments do not fit a world_size of {len(self)}")
        return self._call(self._new_call(CALL, method), [self._dump(((one,), {})) for one in each])

    def health(self, *, stall_after: float = 30.0) -> list[Health]:  # type: ignore[override]
        """Each rank's `Health`."""
        return self._health(stall_after)

    def stacks(self) -> list[str]:  # type: ignore[override]
        """Each rank's Python stacks as text."""
        return self._stacks()

    def restart(self) -> None:
        """End all ranks and build them anew, as a death does. It counts towards `max_restarts`.

        It returns at once, and later calls wait. During a restart it does nothing.
        """
        self._client.check_open()
        driver = self._client.driver
        if error := driver.ask(lambda: driver.supervisor.restart(time.monotonic())):
            raise error

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Give the engines `timeout` seconds to finish and to run their `close`, then end them.

        Nothing is left afterwards. If an engine's own clean-up failed, that is raised.
        """
        self._client.close(seconds_of(NEVER if timeout is None else timeout))

    def __enter__(self) -> EngineGroup:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close(1.0 if isinstance(error, KeyboardInterrupt) else CLOSE_SECONDS)
        except Exception as second:
            if error is None:
                raise
            logging.getLogger("safeproc").warning("%s", second)  # the first error matters more
