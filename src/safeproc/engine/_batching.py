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
from ._protocol import DROPPED, STEPS, TAKEN, VALUE, Command, Reply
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
        self._counts: dict[int, int] = {}  # by a request's id, its items, where that matters
        self._outbox: list[Reply] = []

    def in_lockstep(self) -> bool:
        """The same on all ranks after the same shared commands."""
        return not self.paused and (self._unagreed or bool(self._runnable(shared=True)))

    def can_step_alone(self) -> bool:
        return bool(self._runnable(shared=False))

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
            self._outbox.append(Reply(command.id, TAKEN))

    def give_credit(self, request: Request, credit: int) -> None:
        request._credit = credit

    def cancel(self, request: Request) -> None:
        """One that the engine has never seen needs no last step."""
        request.cancelled = True
        if not request._has_run:
            del self.requests[request.id]
            self._link.send(Reply(request.id, DROPPED))

    def cancel_streams(self) -> None:
        for request in [request for request in self.requests.values() if request._is_stream]:
            self.cancel(request)

    def agree(self, commands_received: int) -> int:
        """Settle the last step with the other ranks. Gives how many shared commands all have."""
        ended, counts = self._ended, self._counts
        self._unagreed, self._ended, self._counts = False, {}, {}
        report = commands_received, ended, counts
        try:
            reports = all_gather_object(report, self._group, timeout=math.inf)
        except BroadcastError as error:  # a rank is gone, which the owner deals with
            reports = [report]
            for request in [request for request in self.requests.values() if request._shared]:
                self._drop(request, self._link.failure(request._command, error))
        received, all_ended, all_counts = zip(*reports, strict=True)
        if all_ended.count(ended) < len(reports):
            self._settle_ends(all_ended)
        if all_counts.count(counts) < len(reports):
            self._settle_counts(all_counts)
        self._flush()
        return int(min(received))

    def step(self, shared: bool) -> None:
        """One step of each method that has requests to run."""
        if shared and self.paused:
            return
        if shared and self._unagreed:
            self.agree(0)  # a new request may have failed on one rank; no command is agreed on here
        runnable = self._runnable(shared)
        for name, method in self.methods.items() if runnable else ():
            if requests := [request for request in runnable if request._command.method == name]:
                self._unagreed |= shared
                self._run_step(method, requests, shared)

    def _runnable(self, shared: bool) -> list[Request]:
        """A stream whose reader is far behind sits out."""
        return [
            request
            for request in self.requests.values()
            if request._shared is shared and (request._sent < request._credit or request.cancelled)
        ]

    def _run_step(self, method: Callable[..., Any], requests: list[Request], shared: bool) -> None:
        outbox, raised = self._outbox, False
        for request in requests:
            request._outbox, request._has_run = outbox, True
        try:
            method(requests.copy())
        except BaseException as error:
            raised = True
            for request in requests:
                request._end = self._link.failure(request._command, error)
        for request in requests:
            request._outbox = None
            if request._end is not None or request.cancelled:
                self._drop(request, end := request._end or Reply(request.id, DROPPED))
                if shared:
                    self._ended[request.id] = end.status
            elif shared and (request._all_send or request._sent >= request._credit):
                self._counts[request.id] = request._sent
        self._steps += 1
        # The owner's work would compete with the exchange, so that comes first. But after an
        # exception it may never end, as the other ranks may be waiting in a collective.
        if raised or not shared:
            self._flush()

    def _flush(self) -> None:
        if self._outbox or time.monotonic() > self._reported_at + _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self._link.send(Reply(self._steps, STEPS), *self._outbox)
            self._outbox.clear()

    def _settle_counts(self, all_counts: Sequence[dict[int, int]]) -> None:
        """A stream sits out on all ranks once the one that sends has used up its credit."""
        for id in sorted(self.requests.keys() & set().union(*all_counts)):
            request, counts = self.requests[id], [each.get(id, 0) for each in all_counts]
            request._sent = max(counts)
            if request._all_send and min(counts) != request._sent:
                text = f"the ranks have sent different numbers of items, {counts}"
                self._disagree(request, f"{text}; options(reply=) takes one rank's")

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
        self._drop(request, self._link.failure(request._command, RuntimeError(text)))

    def _drop(self, request: Request, end: Reply) -> None:
        del self.requests[request.id]
        self._outbox.append(end)
