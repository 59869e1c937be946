"""A rank's side of the protocol, whatever carries the messages."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import traceback
import types
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import torch.distributed as dist

from ..codec._pickling import dump, load
from ..errors import BroadcastError
from ._protocol import BUILD, CALL, CLOSE, DROP, EXHAUSTED, FAILURE, NEXT, OPEN, RUN, VALUE
from ._streams import EXHAUSTED_MARK, AsyncSource, Stream


class Server:
    """`prepare` bootstraps the rank. A fork has its `recipe` already; others get it by BUILD."""

    def __init__(self, prepare: Callable[[], object], recipe: Any = None) -> None:
        self._prepare, self._recipe = prepare, recipe
        self._engine: Any = None
        self._streams: dict[Any, Stream] = {}
        self._last_id = -1

    def is_new(self, id: int) -> bool:
        """An owner that was interrupted while sending sends again."""
        return id > self._last_id

    def handle(self, id: int, action: int, subject: Any, frames: Any) -> tuple[int, Sequence[Any]]:
        """The reply's status and frames. Only SystemExit gets through."""
        self._last_id, doing = id, ""
        try:
            if action == CALL:
                args, kwargs = load(frames)
                value = getattr(self._engine, subject)(*args, **kwargs)
                if inspect.iscoroutine(value):
                    value = self._loop.run_until_complete(value)
                elif type(value) in (types.GeneratorType, types.AsyncGeneratorType):
                    raise TypeError(f"{subject} gives a generator, so use stream or astream")
            else:
                value = self._manage(id, action, subject, frames)
                if value is EXHAUSTED_MARK:
                    return EXHAUSTED, dump(None)
            doing = "The result could not be encoded.\n"
            return VALUE, dump(value)
        except SystemExit:
            raise
        except BaseException as error:
            return FAILURE, _describe(error, doing)

    def _manage(self, id: int, action: int, subject: Any, frames: Any) -> Any:
        if action == NEXT:
            return self._streams[subject].next() if subject in self._streams else EXHAUSTED_MARK
        if action == RUN:
            function, args = load(frames)
            return function(*args)
        if action == OPEN:
            args, kwargs = load(frames)
            made = getattr(self._engine, subject)(*args, **kwargs)
            if inspect.iscoroutine(made):
                made.close()
                raise TypeError(f"{subject} gives one result, so use call or acall")
            is_async = isinstance(made, AsyncIterator)
            self._streams[id] = Stream(AsyncSource(made, self._loop) if is_async else made)
        elif action == DROP:
            self._drop(subject)
        elif action == BUILD:
            self._prepare()
            factory, args, kwargs = self._recipe or load(frames)
            self._recipe = None
            self._engine = factory(*args, **kwargs)
        elif action == CLOSE:
            self._close()
        return None

    def _drop(self, stream_id: int) -> None:
        if stream_id in self._streams:
            self._streams.pop(stream_id).close()

    def _close(self) -> None:
        engine, self._engine = self._engine, None
        with contextlib.ExitStack() as steps:  # each runs, even if another raises
            if callable(close := getattr(engine, "close", None)):
                steps.callback(self._complete, close)
            for stream_id in list(self._streams):
                steps.callback(self._drop, stream_id)

    def _complete(self, method: Callable[[], object]) -> None:
        if inspect.iscoroutine(result := method()):
            self._loop.run_until_complete(result)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Async methods run one at a time too, on a loop that lasts from call to call."""
        return asyncio.new_event_loop()


def _describe(error: BaseException, doing: str) -> Sequence[Any]:
    text = doing + "".join(traceback.format_exception(error)).rstrip()
    original = None
    with contextlib.suppress(Exception):
        original = [bytearray(frame) for frame in dump(error)]
    # A broken collective is often only the echo of another rank's fault.
    echo = isinstance(error, BroadcastError | dist.DistError) or (
        type(error) is RuntimeError and "gloo" in text.rpartition("RuntimeError")[2].lower()
    )
    lines = traceback.format_exception_only(error)
    summary = next(line for line in lines if line[0] != " ").strip()  # past a SyntaxError's place
    frames: Sequence[Any] = dump((summary, text, original, echo))
    return frames
