"""A rank's step loop: which requests are in each step, and how the ranks agree on that.

A request that all ranks got is shared. While any of those can run, the ranks go in lockstep: before
each step they exchange how many commands they have, and what the last step did.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..broadcast import all_gather_object
from ..errors import BroadcastError
from ._link import Link
from ._protocol import ALL_RANKS, DROPPED, STEPS, VALUE, Command, Reply
from ._request import Request

_REPORT_SECONDS = 0.05  # between two signs of life from steps that have nothing else to send


class Batches:
    """`group` is a process group of its own, or None for a lone rank."""

    def __init__(self, link: Link, methods: dict[str, Callable[..., Any]], group: Any) -> None:
        self.methods, self._link, self._group = methods, link, group
        self.requests: dict[int, Request] = {}
        self.paused = False
        self._steps, self._reported_at = 0, 0.0
        # What the other ranks have yet to hear about.
        self._unagreed = False
        self._ended: dict[int, int] = {}  # by a request's id, its status
        self._streams: list[Request] = []

    def in_lockstep(self) -> bool:
        """The same on all ranks after the same shared commands."""
        return not self.paused and (self._unagreed or any(self._runnable(shared=True)))

    def can_step_alone(self) -> bool:
        return any(self._runnable(shared=False))

    def add(self, command: Command) -> None:
        shared = command.shared and self._group is not None
        self._unagreed |= shared  # its arguments may fail to decode on another rank
        try:
            request = Request(self._link, command, shared, self._link.arguments(command))
        except BaseException as error:
            self._link.send(reply := self._link.failure(command, error))
            if shared:
                self._ended[command.id] = reply.status
        else:
            self.requests[command.id] = request

    def give_credit(self, request: Request, credit: int) -> None:
        request._credit = credit

    def cancel(self, request: Request) -> None:
        """One that the engine has never seen needs no last step."""
        request.cancelled = True
        if not request._has_run:
            self._drop(request, Reply(request.id, DROPPED))

    def cancel_streams(self) -> None:
        for request in [request for request in self.requests.values() if request._is_stream]:
            self.cancel(request)

    def agree(self, commands_received: int) -> int:
        """Settle the last step with the other ranks. Gives how many shared commands all have."""
        ended, streams = self._ended, self._streams
        self._unagreed, self._ended, self._streams = False, {}, []
        report = commands_received, ended, [request._sent for request in streams]
        try:
            reports = all_gather_object(report, self._group, timeout=math.inf)
        except BroadcastError as error:  # a rank is gone, which the owner deals with
            for request in [request for request in self.requests.values() if request._shared]:
                self._drop(request, self._link.failure(request._command, error))
            return commands_received
        received, all_ended, all_sent = zip(*reports, strict=True)
        if any(each != ended for each in all_ended):
            self._settle_ends(all_ended)
        for request, counts in zip(streams, zip(*all_sent, strict=True), strict=True):
            request._sent = max(counts)
            if request._command.reply == ALL_RANKS and min(counts) != request._sent:
                text = f"the ranks have sent different numbers of items, {list(counts)}"
                self._disagree(request, f"{text}; options(reply=) takes one rank's")
        return int(min(received))

    def step(self, shared: bool) -> None:
        """One step of each method that has requests to run."""
        if shared and self._unagreed and not self.paused:
            self.agree(0)
        if shared and self.paused:
            return
        by_method: dict[str, list[Request]] = {}
        for request in self._runnable(shared):
            by_method.setdefault(request._command.method, []).append(request)
        for name, requests in by_method.items():
            self._run_step(self.methods[name], requests)
            if shared:
                self._unagreed = True
                self._streams += (request for request in requests if request._is_stream)

    def _runnable(self, shared: bool) -> Any:
        """A stream whose reader is far behind sits out."""
        return (
            request
            for request in self.requests.values()
            if request._shared is shared and (request._sent < request._credit or request.cancelled)
        )

    def _run_step(self, method: Callable[..., Any], requests: list[Request]) -> None:
        outbox: list[Reply] = []
        for request in requests:
            request._outbox, request._has_run = outbox, True
        try:
            method(requests.copy())
        except BaseException as error:
            for request in requests:
                request._end = self._link.failure(request._command, error)
        for request in requests:
            request._outbox = None
            if end := request._end or (request.cancelled and Reply(request.id, DROPPED)):
                del self.requests[request.id]
                outbox.append(end)
                if request._shared:
                    self._ended[request.id] = end.status
        self._steps += 1
        if outbox or time.monotonic() > self._reported_at + _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self._link.send(Reply(self._steps, STEPS), *outbox)

    def _settle_ends(self, all_ended: Sequence[dict[int, int]]) -> None:
        """A request that has ended on some ranks cannot go on without them."""
        for id in sorted(self.requests.keys() & set().union(*all_ended)):
            finished = [rank for rank, ended in enumerate(all_ended) if ended.get(id) == VALUE]
            others = [rank for rank, ended in enumerate(all_ended) if id not in ended]
            if len(finished) + len(others) < len(all_ended):
                self._drop(self.requests[id], Reply(id, DROPPED))  # another rank has the error
            else:
                text = f"ranks {finished} finished the request, but ranks {others} did not"
                self._disagree(self.requests[id], text)

    def _disagree(self, request: Request, text: str) -> None:
        if request.id in self.requests:
            self._drop(request, self._link.failure(request._command, RuntimeError(text)))

    def _drop(self, request: Request, end: Reply) -> None:
        del self.requests[request.id]
        self._link.send(end)
