"""The calls that have not ended, from the wait for room to the last reply. There is no I/O here."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterable
from concurrent.futures import CancelledError

from ._call import NEVER, Call, Outcome
from ._deadlines import Deadlines
from ._effects import Admit, Deliver, Effect, Send
from ._plan import Plan
from ._protocol import (
    BUILD,
    CANCEL,
    CREDIT,
    DEFERRED,
    DROPPED,
    INLINE_LIMIT,
    ITEM,
    PAUSE,
    RESUME,
    TAKEN,
    Command,
    Reply,
)

CAUSE_SECONDS = 0.5  # how long a failure waits for another rank to report the real cause

_ENDED = Reply(0, DROPPED)


class PendingCalls:
    """A call moves from `blocked` through `held` to `sent`, and none overtakes another."""

    def __init__(self, plan: Plan, effects: collections.deque[Effect]) -> None:
        self._plan, self._effects = plan, effects
        self.ids = itertools.count(1)
        self.deadlines = Deadlines()
        self.blocked: collections.OrderedDict[int, Call] = collections.OrderedDict()  # no room
        self.held: dict[int, Call] = {}  # until the ranks are ready
        self.sent: dict[int, Call] = {}  # until every rank has ended it, even if it is done
        self.holding = True
        self.close_sent = False  # after which no command may follow
        self.has_batches = False
        self.bytes = self.submitted = self.ended = 0
        self._admitting: Call | None = None
        self._one_rank_calls: set[int] = set()

    def has_room(self, size: int, on_the_way: int = 0) -> bool:
        """A call that is larger than the limit goes when it is alone."""
        used = self.bytes + on_the_way
        return not used or used + size <= self._plan.max_queued_bytes

    def add(self, call: Call, now: float) -> None:
        call.id = next(self.ids)
        self.submitted += 1
        if call.deadline != NEVER:
            self.deadlines.set(call, call.deadline)
        if call.generation:
            self.bytes += call.size
            self.send(call, now)
        elif call.bodies and not self.blocked and self.has_room(call.size):
            self._enqueue(call, now)
        else:
            self.blocked[call.id] = call
            self.admit(now)

    def admit(self, now: float) -> None:
        while self.blocked:
            call = next(iter(self.blocked.values()))
            if not self.has_room(call.size):
                return
            if not call.bodies:
                if self._admitting is not call:
                    self._admitting = call
                    self._effects.append(Admit(call))
                return
            self._admitting = None
            del self.blocked[call.id]
            self._enqueue(call, now)

    def _enqueue(self, call: Call, now: float) -> None:
        self.bytes += call.size
        if self.holding:
            self.held[call.id] = call
        else:
            self.send(call, now)

    def release_held(self, now: float) -> None:
        held, self.held, self.holding = self.held, {}, False
        for call in held.values():
            self.send(call, now)

    def send(self, call: Call, now: float) -> None:
        shared = len(call.ranks) == self._plan.world_size
        if self.has_batches and not shared and not call.batched and not call.is_stream:
            # Its rank may wait in it for another rank's call, which a step would hold up.
            if not self._one_rank_calls:
                self._tell_all(PAUSE)
            self._one_rank_calls.add(call.id)
        self.sent[call.id] = call
        call.asked_at = now
        call.unread.update(call.ranks)
        large = call.size > INLINE_LIMIT
        targets = [call.ranks] if len(call.bodies) == 1 else [(rank,) for rank in call.ranks]
        for ranks, body in zip(targets, call.bodies, strict=True):
            command = Command(
                call.id, call.action, shared, body, call.method, call.reply, call.credit, large
            )
            self._effects.append(Send(ranks, command))

    def note_reply(self, rank: int, reply: Reply, now: float) -> None:
        call, status = self.sent[reply.id], reply.status
        if call.unread and status != DEFERRED:
            call.unread.discard(rank)
            if not call.unread:
                self._free_arguments(call)
                if self.blocked:
                    self.admit(now)
        if status == TAKEN:
            return
        if call.id in self._one_rank_calls:
            self._one_rank_calls.remove(call.id)
            if not self._one_rank_calls:
                self._tell_all(RESUME)
        if status == DEFERRED:
            return
        if status != ITEM:
            call.ends[rank] = _ENDED if call.done else reply
            if len(call.ends) == len(call.ranks):
                del self.sent[call.id]
        if call.done or call.expired:
            return
        if status == ITEM and (item := call.add_item(rank, reply.body)):
            if call.deadline != NEVER and call.tentative is None:
                self.deadlines.set(call, NEVER)  # until the reader waits again
            self._effects.append(Deliver(call, item))
        if call.only_values_so_far(reply) and not call.batched:
            if len(call.ends) == len(call.ranks):
                self.finish(call, call.values())
        elif call.ends:
            self._judge(call, now)

    def _judge(self, call: Call, now: float) -> None:
        outcome, certain = call.judge(self._plan.name)
        if outcome and certain:
            self.finish(call, outcome)
        elif outcome:
            if call.tentative is None:
                self.deadlines.set(call, min(call.deadline, now + CAUSE_SECONDS))
            call.tentative = outcome

    def note_read(self, call: Call, read: int, deadline: float, now: float) -> None:
        """A stream's reader has taken `read` items, and waits for the next."""
        if call.done or call.expired:
            return
        if call.delivered <= read and call.tentative is None:
            self.deadlines.set(call, deadline)
        if read + call.window >= call.credit + call.credit_step and call.id in self.sent:
            call.credit, call.asked_at = read + call.window, now
            self._tell(call, CREDIT)

    def can_withdraw(self, call: Call) -> bool:
        """Whether cancelling would keep the call from running on."""
        return not call.done and (call.batched or call.id in self.blocked or call.id in self.held)

    def cancel(self, call: Call, now: float) -> None:
        if call.id and not call.done:
            self.finish(call, Outcome(error=CancelledError()))
            self.admit(now)

    def finish(self, call: Call, outcome: Outcome) -> None:
        """The one place where a call ends."""
        call.done = True
        if call.action == BUILD:
            call.error = outcome.error
        else:
            self.ended += 1
        if call.deadline != NEVER:
            self.deadlines.set(call, NEVER)
        if outcome.error is not None:
            self.withdraw(call)
        # A future or a traceback may keep the call, but must not keep its replies' memory.
        call.ends, call.items, call.tentative = dict.fromkeys(call.ends, _ENDED), {}, None
        self._effects.append(Deliver(call, outcome))

    def withdraw(self, call: Call) -> None:
        """A plain call that was sent runs all the same, since other ranks may be in it."""
        if self.blocked.pop(call.id, None):
            call.bodies = call.leases = self._admitting = None
        elif self.held.pop(call.id, None):
            self._free_arguments(call)
        elif call.id in self.sent and (call.is_stream or call.batched):
            self._tell(call, CANCEL)

    def fail(self, calls: Iterable[Call], error: BaseException) -> None:
        """One that has expired keeps that error, which comes with the ranks' stacks."""
        for call in list(calls):
            if not call.done and not call.expired:
                self.finish(call, Outcome(error=copy.copy(error)))

    def forget_ranks(self, error: BaseException) -> list[object]:
        """Fail what was sent. Gives the leases, since the ranks are not gone yet."""
        lost, self.sent, self.holding = list(self.sent.values()), {}, True
        self._one_rank_calls.clear()
        leases = [call.leases for call in lost]
        for call in lost:
            if call.unread:
                self._free_arguments(call)
        self.fail(lost, error)
        return leases

    def forget_rank(self, rank: int, error: BaseException, now: float) -> None:
        """During a close, a death leaves the other ranks' calls alone."""
        lost = [call for call in self.sent.values() if rank in call.ranks and rank not in call.ends]
        self.fail(lost, error)
        for call in lost:
            self.note_reply(rank, Reply(call.id, DROPPED), now)

    def cancel_abandoned(self) -> None:
        """A close must not wait for a task or a future that no caller waits for."""
        for call in self.sent.values():
            if call.done and not (call.is_stream or call.batched):
                self._tell(call, CANCEL)

    def _free_arguments(self, call: Call) -> None:
        self.bytes -= call.size
        call.bodies = call.leases = None

    def _tell(self, call: Call, action: int) -> None:
        if not self.close_sent:
            shared = len(call.ranks) == self._plan.world_size
            command = Command(call.id, action, shared, count=call.credit)
            self._effects.append(Send(call.ranks, command))

    def _tell_all(self, action: int) -> None:
        if not self.close_sent:
            self._effects.append(Send(range(self._plan.world_size), Command(0, action, True)))
