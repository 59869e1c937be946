"""The supervisor under any order of events, against ranks and a clock that are only data."""

import collections
import dataclasses
import math

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from safeproc import DeadlineError, WorkerDiedError
from safeproc.engine import _effects as effects, _protocol as protocol
from safeproc.engine._call import Call
from safeproc.engine._plan import Plan
from safeproc.engine._protocol import ALL_RANKS, CALL, OPEN, Reply
from safeproc.engine._runtime import Death
from safeproc.engine._supervisor import State, Supervisor

LIMIT = 100_000
RANK, INDEX = st.integers(0, 2), st.integers(0, 20)
TIMEOUT = st.sampled_from([math.inf, math.inf, 0.1, 5])


def plan_for(world_size, max_restarts=0):
    fields = dict.fromkeys(field.name for field in dataclasses.fields(Plan))
    given = {"name": "Engine", "start_timeout": 600, "max_queued_bytes": LIMIT}
    return Plan(**fields | given | {"world_size": world_size, "max_restarts": max_restarts})


class Rank:
    """Takes its commands in order, and ends each call once, at a time that the test chooses."""

    def __init__(self):
        self.got, self.unread, self.replies = [], collections.deque(), collections.deque()
        self.open, self.sent = {}, collections.Counter()
        self.alive, self.closing = True, None

    def take(self):
        command = self.unread.popleft()
        if command.action in (protocol.BUILD, CALL, OPEN):
            self.open[command.id] = command
            if command.report_taken:
                self.replies.append(Reply(command.id, protocol.TAKEN))
        elif command.action == protocol.CREDIT and command.id in self.open:
            self.open[command.id] = command
        elif command.action == protocol.CANCEL and command.id in self.open:
            self.end(command.id, protocol.DROPPED)
        elif command.action == protocol.CLOSE:
            self.closing = command.id

    def end(self, id, status):
        del self.open[id]
        self.replies.append(Reply(id, status, b"%d" % id, "Error"))

    def work(self, index, status):
        if self.open:
            command = list(self.open.values())[index % len(self.open)]
            if status != protocol.ITEM:
                self.end(command.id, status)
            elif self.sent[command.id] < command.count:
                self.replies.append(Reply(command.id, status, b"%d" % self.sent[command.id]))
                self.sent[command.id] += 1
        elif self.closing is not None:
            self.replies += Reply(self.closing, protocol.CLEANING), Reply(self.closing, 0)
            self.closing = None


class Machine(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 3),
        restarts=st.integers(0, 3),
        restores=st.booleans(),
        ready=st.sampled_from([True, True, True, False]),
    )
    def launch(self, size, restarts, restores, ready):
        self.now, self.ranks = 0.0, [Rank() for _ in range(size)]
        self.supervisor = Supervisor(plan_for(size, restarts), (b"", None), None, restores, 0)
        self.supervisor.calls.has_batches = size > 1
        self.calls, self.ends, self.items = [], {}, collections.Counter()
        self.sent_to, self.read = {}, collections.Counter()
        self.dumps, self.hooks = collections.deque(), []
        self.restarts = self.stops = self.reports = self.deaths = 0
        self.max_restarts, self.told_to_close = restarts, False
        self.apply()
        if ready:
            self.finish_all_work()

    def apply(self):
        supervisor = self.supervisor
        while supervisor.effects:
            match effect := supervisor.effects.popleft():
                case effects.Send():
                    self.check_send(effect.command)
                    for rank in effect.ranks:
                        self.ranks[rank].got.append(effect.command)
                        self.ranks[rank].unread.append(effect.command)
                case effects.Admit() if not effect.call.done:
                    effect.call.bodies = [b""]
                    supervisor.calls.admit(self.now)
                case effects.Deliver():
                    self.check_delivery(effect.call, effect.outcome)
                case effects.DumpStacks():
                    self.dumps.append(effect.ranks)
                case effects.Restart():
                    self.restarts += 1
                    self.ranks = [Rank() for _ in self.ranks]
                case effects.RunOnRestart():
                    self.hooks.append(effect.generation)
                case effects.ReportFailure():
                    self.reports += 1
                case effects.Stop():
                    self.stops += 1
                    for rank in self.ranks:
                        rank.alive = False

    def check_send(self, command):
        assert not self.told_to_close and not self.stops, "sent after a close"
        self.told_to_close = command.action == protocol.CLOSE
        if command.action in (CALL, OPEN):
            (call,) = (call for call in self.calls if call.id == command.id)
            assert call not in self.sent_to and call not in self.ends, "sent twice, or too late"
            self.sent_to[call] = self.restarts
            assert call.generation or not self.is_restoring(), "it overtook on_restart"

    def is_restoring(self):
        return self.supervisor.generation in self.hooks

    def check_delivery(self, call, outcome):
        assert call not in self.ends, "delivered after its end"
        count = len(call.ranks) if call.reply == ALL_RANKS else 1
        if outcome.is_item:
            assert outcome.bodies == [b"%d" % self.items[call]] * count
            self.items[call] += 1
            assert self.items[call] <= self.read[call] + call.window
            return
        self.ends[call] = outcome
        if outcome.error is None:
            assert outcome.bodies == [b"%d" % call.id] * count, "another call's values"

    def pick(self, index):
        return self.calls[index % len(self.calls)]

    @rule(
        only=st.none() | RANK,
        action=st.sampled_from([CALL, OPEN]),
        batched=st.booleans(),
        size=st.sampled_from([1000, 1000, 60_000, 150_000]),
        stored=st.booleans(),
        timeout=TIMEOUT,
        one_reply=st.booleans(),
        in_hook=st.booleans(),
    )
    def submit(self, only, action, batched, size, stored, timeout, one_reply, in_hook):
        ranks = range(len(self.ranks)) if only is None else (only % len(self.ranks),)
        reply = 0 if one_reply and only is None and not batched else ALL_RANKS
        call = Call(action, "method", ranks, reply, batched)
        call.size, call.deadline = size, self.now + timeout
        call.generation = self.hooks[0] if in_hook and self.hooks else 0
        call.bodies = [b""] if stored or call.generation else None
        self.calls.append(call)
        self.supervisor.submit(call, self.now)
        self.apply()

    @precondition(lambda self: self.calls)
    @rule(index=INDEX)
    def cancel(self, index):
        self.supervisor.calls.cancel(self.pick(index), self.now)
        self.apply()

    @precondition(lambda self: self.calls)
    @rule(index=INDEX, timeout=TIMEOUT)
    def read_an_item(self, index, timeout):
        if self.read[call := self.pick(index)] < self.items[call]:
            self.read[call] += 1
            self.supervisor.calls.note_read(call, self.read[call], self.now + timeout, self.now)
            self.apply()

    @rule(
        rank=RANK,
        index=INDEX,
        status=st.sampled_from(
            [*[protocol.VALUE, protocol.ITEM] * 3, protocol.FAILURE, protocol.SECONDARY]
        ),
        heard=st.booleans(),
    )
    def a_rank_works(self, rank, index, status, heard):
        rank %= len(self.ranks)
        while self.ranks[rank].unread:
            self.ranks[rank].take()
        self.ranks[rank].work(index, status)
        if heard:
            self.hear(rank)

    @rule(index=INDEX)
    def all_ranks_send_an_item(self, index):
        for rank in range(len(self.ranks)):
            self.a_rank_works(rank, index, protocol.ITEM, True)

    def hear(self, number):
        while (rank := self.ranks[number]).replies and rank.alive:
            self.supervisor.received(number, rank.replies.popleft(), self.now)
            self.apply()

    @rule()
    def finish_all_work(self):
        for _ in range(len(self.calls) + 3):
            for rank in range(len(self.ranks)):
                self.a_rank_works(rank, 0, protocol.VALUE, True)

    @rule(seconds=st.sampled_from([0.05, 0.2, 0.2, 6, 6, 700]))
    def time_passes(self, seconds):
        self.now += seconds
        self.supervisor.tick(self.now)
        self.apply()
        assert self.supervisor.next_deadline() > self.now
        overdue = [c for c in self.calls if c.deadline <= self.now and c not in self.ends]
        assert all(call.expired for call in overdue) and (self.dumps or not overdue)

    @precondition(lambda self: self.dumps)
    @rule()
    def stacks_arrive(self):
        self.supervisor.stacks_dumped(dict.fromkeys(self.dumps.popleft(), "stack"), self.now)
        self.apply()

    @precondition(lambda self: self.hooks)
    @rule(error=st.sampled_from([None, None, ValueError()]))
    def on_restart_returns(self, error):
        self.supervisor.restored(self.hooks.pop(0), error, self.now)
        self.apply()

    @precondition(lambda self: len(self.calls) > 1)
    @rule(rank=RANK)
    def a_rank_dies(self, rank):
        rank %= len(self.ranks)
        self.hear(rank)
        if self.ranks[rank].alive:
            self.ranks[rank].alive = False
            was_running, before = self.supervisor.state is State.RUNNING, self.reports
            in_flight = [c for c in self.sent_to if c not in self.ends and not c.expired]
            self.supervisor.died(Death(rank, 1, -9, "was killed"), self.now)
            self.apply()
            if was_running:
                assert self.reports == before + 1
                assert all(type(self.ends[call].error) is WorkerDiedError for call in in_flight)

    @precondition(lambda self: len(self.calls) > 1)
    @rule()
    def restart(self):
        self.supervisor.restart(self.now)
        self.apply()

    @precondition(lambda self: len(self.calls) > 3)
    @rule(timeout=st.sampled_from([0, 5, math.inf]))
    def close(self, timeout):
        self.supervisor.close(self.now + timeout)
        self.apply()

    @invariant()
    def all_ranks_see_one_order(self):
        shared = [[(c.id, c.action) for c in rank.got if c.shared] for rank in self.ranks]
        assert all(each == shared[0] for each in shared)
        ids = [call.id for call in self.sent_to if not call.generation]
        assert ids == sorted(ids), "a call overtook another"

    @invariant()
    def arguments_stay_within_the_limit(self):
        pending = self.supervisor.calls
        held = [c for c in (*pending.sent.values(), *pending.held.values()) if c.bodies and c.size]
        assert pending.bytes == sum(call.size for call in held)
        ordinary = [call.size for call in held if not call.generation]
        assert sum(ordinary) <= LIMIT or len(ordinary) == 1

    @invariant()
    def no_call_waits_while_there_is_room(self):
        pending = self.supervisor.calls
        assert not pending.blocked or not pending.has_room(
            next(iter(pending.blocked.values())).size
        )

    @invariant()
    def the_counts_add_up(self):
        stats, taken = self.supervisor.stats(), [call for call in self.calls if call.id]
        assert stats.restarts == self.restarts <= self.max_restarts and self.stops <= 1
        assert stats.calls_done == sum(call in self.ends for call in taken)
        assert stats.calls_waiting == len(taken) - stats.calls_done

    @invariant()
    def a_rank_with_no_work_is_idle(self):
        for number, rank in enumerate(self.ranks):
            state = self.supervisor.health(number, 1, False, math.inf, self.now).state
            if self.supervisor.state is State.RUNNING:
                assert state == "idle" or rank.unread or rank.open or rank.replies

    def teardown(self):
        """However things stand, working ranks end every call, and a close ends the ranks."""
        if not hasattr(self, "supervisor"):
            return
        for _ in range(len(self.calls) + 2):
            while self.dumps:
                self.stacks_arrive()
            while self.hooks:
                self.on_restart_returns(None)
            self.finish_all_work()
        assert self.ends.keys() >= set(self.calls), "a call never ended"
        actions = collections.Counter(command.action for command in self.ranks[0].got)
        assert self.stops or actions[protocol.PAUSE] == actions[protocol.RESUME]
        self.close(math.inf)
        self.finish_all_work()
        assert self.stops == 1 and self.supervisor.calls.bytes == 0


TestAnyOrderOfEvents = Machine.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=100, stateful_step_count=40)


def running(world_size=1):
    supervisor = Supervisor(plan_for(world_size), (b"", None), None, False, 0)
    for rank in range(world_size):
        supervisor.received(rank, Reply(1, protocol.VALUE), 0)
    supervisor.effects.clear()
    return supervisor


def submit(supervisor, ranks, deadline=math.inf):
    call = Call(CALL, "method", ranks, ALL_RANKS, False)
    call.bodies, call.deadline = [b""], deadline
    supervisor.submit(call, 0)
    return call


def errors_delivered(supervisor):
    return [each.outcome.error for each in supervisor.effects if type(each) is effects.Deliver]


def test_a_death_wins_over_the_broken_collective_that_it_caused():
    supervisor = running(2)
    call = submit(supervisor, range(2))
    supervisor.received(0, Reply(call.id, protocol.SECONDARY), 0)
    supervisor.tick(0.4)
    supervisor.died(Death(1, 7, -9, "was killed"), 0.4)
    assert [(type(error), error.rank) for error in errors_delivered(supervisor)] == [
        (WorkerDiedError, 1)
    ]


def test_one_dump_serves_all_the_calls_that_expire_together():
    supervisor = running()
    for number in range(100):
        submit(supervisor, (0,), deadline=number / 100)
        supervisor.tick(number / 100)
    assert sum(type(each) is effects.DumpStacks for each in supervisor.effects) == 1
    supervisor.stacks_dumped({0: "the stack"}, 1)
    errors = errors_delivered(supervisor)
    assert len(errors) == 100
    assert all(type(error) is DeadlineError and "the stack" in str(error) for error in errors)


def test_answered_calls_leave_no_deadlines_behind():
    supervisor = running()
    submit(supervisor, (0,), deadline=1)
    for _ in range(10_000):
        supervisor.received(0, Reply(submit(supervisor, (0,), deadline=300).id, 0), 0)
    assert len(supervisor.calls.deadlines._heap) < 1100 and supervisor.next_deadline() == 1
