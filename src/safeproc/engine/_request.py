"""`@batched`, and the requests that such a method is given."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ._protocol import ALL_RANKS, ITEM, OPEN, VALUE, Command, Reply

if TYPE_CHECKING:
    from ._link import Link

Method = TypeVar("Method", bound=Callable[..., Any])

_MARK = "_safeproc_batched"


def batched(method: Method) -> Method:
    """Make `method(self, requests)` one step of a loop that runs while any request is open.

    Callers make a request with `stream` or `astream` for its items, and with `call`, `submit` or
    `acall` for its value. Every rank gets the same requests in each step, oldest first.
    """
    if not inspect.isfunction(method):
        raise TypeError(f"@batched goes right above a method, not above {method!r}")
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(method) for is_kind in kinds):
        raise TypeError(
            f"{method.__name__} must be a plain method, with no async or yield: it runs one step, "
            "and hands out its results with request.send and request.finish"
        )
    setattr(method, _MARK, True)
    return method


def batched_methods(engine: object) -> list[str]:
    """Their names. This runs no property or other code of the engine's."""
    members: dict[str, Any] = {}
    for holder in (*reversed(type(engine).__mro__), engine):
        members.update(getattr(holder, "__dict__", {}))
    kinds = (types.FunctionType, types.MethodType)
    return sorted(n for n, m in members.items() if type(m) in kinds and is_batched(m))


def is_batched(method: object) -> bool:
    return hasattr(method, _MARK)


class Request:
    """One caller's request to a batched method.

    `state` is the engine's own, and is kept from step to step. `cancelled` is True in the last step
    of a request that its caller has left, so that the engine can free what it holds.
    """

    id: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any
    cancelled: bool

    def __init__(self, link: Link, command: Command, shared: bool, arguments: Any) -> None:
        self.id, (self.args, self.kwargs) = command.id, arguments
        self.state, self.cancelled = None, False
        self._link, self._command, self._shared = link, command, shared
        self._is_stream = command.action == OPEN
        self._all_send = (
            self._is_stream and command.reply == ALL_RANKS
        )  # an item is a list of theirs
        self._sends = self._is_stream and command.reply in (ALL_RANKS, link.rank)
        self._sent, self._credit = 0, command.count if self._is_stream else 1
        self._has_run = False
        self._outbox: list[Reply] | None = None  # of the step that it is in
        self._end: Reply | None = None

    def __repr__(self) -> str:
        return f"<Request {self.id} to {self._command.method}>"

    def send(self, item: Any) -> None:
        """Give the caller's stream an item, as it is now."""
        outbox = self._outbox
        if self._is_open("send") and self._sends and outbox is not None:
            reply = self._link.reply(self._command, item, ITEM)
            if reply.status == ITEM:
                outbox.append(reply)
                self._sent += 1
            else:
                self._end = reply

    def finish(self, value: Any = None) -> None:
        """End the request. `value` is the result of a `call`; a stream just ends."""
        if self._is_open("finish"):
            self._end = self._link.reply(self._command, None if self._is_stream else value)

    def fail(self, error: BaseException | type[BaseException] | str) -> None:
        """End this request alone, with a `RemoteError` whose cause is `error`."""
        if self._is_open("fail"):
            if isinstance(error, type) and issubclass(error, BaseException):
                error = error()  # as `raise` would
            cause = error if isinstance(error, BaseException) else RuntimeError(error)
            self._end = self._link.failure(self._command, cause)

    def _is_open(self, method: str) -> bool:
        if self._outbox is None:
            raise RuntimeError(f"request.{method} works only in a step that was given the request")
        if self._end is not None and self._end.status == VALUE:
            late = RuntimeError(f"request.{method} was called after request.finish")
            self._end = self._link.failure(self._command, late)
        return self._end is None and not self.cancelled
