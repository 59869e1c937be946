"""How the ranks of a tree fail together: who is dead, who is late, and who has given up.

A failure goes to every neighbour over gloo, whose threads pass it on, and into the host's shared
memory, where waiting ranks look. It names the first exchange that it spoils, so a rank that leaves
after its last call does not fail those that are still finishing that call.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ..errors import BroadcastError, DeadlineError, SafeprocError
from ._gloo import FAILURE, ROLL_CALL, GlooConnection
from ._shm import ALARM, OVERDUE, PROGRESS, WAITING_FOR, Host
from ._transport import Members, encode_message

_ANSWER_SECONDS = 1.0  # a rank that is silent for longer counts as frozen
_LEADER_SECONDS = _ANSWER_SECONDS + 1  # for a host's leader to notice a deadline and ask
_ANSWER_CHECK_SECONDS = 0.02
_CONFIRM_SECONDS = 0.5
_PEERS_PER_CHECK = 8
_TEXT_LIMIT, _RANKS_LIMIT = 1000, 2048  # so that a failure always fits one message


class Failure(msgspec.Struct, array_like=True):
    exchange: int
    reporter: int
    text: str
    culprit: int | None  # these are the ranks that users see
    late: list[int] | None


class Answer(msgspec.Struct, array_like=True):
    """To a roll call, for all the ranks on one side of a connection."""

    exchange: int
    absent: list[int]  # with those that have not answered yet
    is_complete: bool


class Monitor:
    def __init__(self, members: Members, host: Host | None, remote: Sequence[GlooConnection]):
        self._members, self._host, self._remote = members, host, remote
        self._spans_hosts = host is None or len(host.addresses) < len(members.names)
        self.words = host.words if host else memoryview(bytearray(64)).cast("Q")
        # PROGRESS counts the starts and ends of exchanges, so it is odd within one.
        self.state = host.states[members.rank] if host else memoryview(bytearray(64)).cast("Q")
        self.deadline: float | None = None
        self._wait = 0.0, 0.0  # the start and the deadline of the last wait that was checked
        self._failure: Failure | None = None
        self._informed: set[int] = set()  # neighbours that have shown that they know of it
        self._lock = threading.RLock()
        peers = sorted(host.connections if host else (), key=lambda rank: rank < members.rank)
        self._peers, self._next_peers = peers, itertools.cycle(peers)
        self._asked: tuple[int, float] = (0, 0.0)  # in which exchange, and when
        # The latest answers, by exchange and neighbour, since ranks may be one exchange apart.
        self._heard: dict[tuple[int, int], Answer] = {}
        self._told: dict[tuple[int, int], Answer] = {}

    @property
    def _exchange(self) -> int:
        """The number of the current exchange, or else of the next."""
        return int(self.state[PROGRESS]) // 2 + 1

    def check(self, awaited: Any, since: float) -> float:
        """Raise if the wait for a connection cannot end well. Otherwise, give its deadline."""
        self.state[WAITING_FOR] = awaited.rank + 1
        dead = self._dead_peer(awaited.rank)
        exhausted = awaited in self._remote and awaited.is_exhausted()
        self.raise_failure()  # after those, since a rank says why before it goes
        if dead is not None:
            raise dead
        if exhausted:
            raise self._members.gone(awaited.rank, awaited.ended)
        self.correct_answers()
        if self._wait[0] != since:  # reading the group's timeout is most of an idle rank's work
            self._wait = since, self._members.deadline(self.deadline, since)
        now, deadline = time.monotonic(), self._wait[1]
        if now < deadline and self.words[OVERDUE] != self._exchange:
            return deadline
        if now < (deadline := self._ask_who_is_late(now)):
            return deadline
        raise self._members.late(self._late_ranks(awaited.rank))

    def raise_failure(self) -> None:
        if self.words[ALARM] and self._host:
            for message in self._host.failures():
                self._spread(msgspec.msgpack.decode(message, type=Failure))
        if (failure := self._failure) is None or failure.exchange > self._exchange:
            return
        names = self._members.names
        if failure.late is None:
            raise BroadcastError(failure.text, failure.culprit)
        if names[self._members.rank] in failure.late:
            name = names[failure.reporter]
            raise BroadcastError(f"rank {name} gave up: {failure.text}", name)
        raise DeadlineError(failure.text, failure.late)

    def abort(self, error: SafeprocError) -> None:
        failure = self._describe(error, self._exchange)
        self._spread(failure)
        if self._host:
            self._host.publish_failure(encode_message(self._failure))
            self.words[ALARM] = 1
        # gloo cannot call off a transfer, which would go on in memory that is the user's again.
        if busy := [each for each in self._remote if each.in_transfer]:
            until = time.monotonic() + _CONFIRM_SECONDS
            for each in busy:
                while not (each.ended or each.rank in self._informed or time.monotonic() > until):
                    time.sleep(0.005)
            for each in busy:
                each.hang_up()

    # Deaths.

    def _dead_peer(self, awaited: int) -> BroadcastError | None:
        """Each rank looks at a few peers in turn, so the work does not grow with their number."""
        if (host := self._host) is None:
            return None
        some = itertools.islice(self._next_peers, min(len(self._peers), _PEERS_PER_CHECK))
        for rank in {awaited, *some} & host.connections.keys():
            if host.is_dead(rank) and host.states[rank][PROGRESS] < 2 * self._exchange:
                return self._members.gone(rank, f"its process {host.addresses[rank].pid} has ended")
        return None

    def on_loss(self, connection: GlooConnection) -> None:
        error = self._members.gone(connection.rank, connection.ended)
        self._spread(self._describe(error, connection.headers + 1))

    def on_message(self, connection: GlooConnection, kind: int, message: bytes) -> None:
        if kind == FAILURE:
            self._spread(msgspec.msgpack.decode(message, type=Failure))
            self._informed.add(connection.rank)
        else:
            answer = msgspec.msgpack.decode(message, type=Answer)
            self._heard[answer.exchange, connection.rank] = answer
            self._answer_roll_call(answer.exchange)

    def _describe(self, error: SafeprocError, exchange: int) -> Failure:
        late = error.ranks[:_RANKS_LIMIT] if isinstance(error, DeadlineError) else None
        text = str(error)[:_TEXT_LIMIT].encode(errors="replace").decode()
        return Failure(exchange, self._members.rank, text, getattr(error, "rank", None), late)

    def _spread(self, failure: Failure) -> None:
        """The first failure stands, unless another spoils an earlier exchange."""
        with self._lock:
            if self._failure is not None and self._failure.exchange <= failure.exchange:
                return
            message = encode_message(failure)
            for connection in self._remote:
                connection.notify(FAILURE, message)
            if self._host and self._remote:
                self._host.publish_failure(message)
            self._failure, self.words[ALARM] = failure, 1
        for connection in self._remote:
            connection.wake()

    # Deadlines.

    def _ask_who_is_late(self, now: float) -> float:
        """Gives the time at which to look for answers again, or `now` if no more are needed."""
        exchange = self._exchange
        if not self._spans_hosts or len(self._members.names) == 2:
            return now
        if not self._remote and self._absent_here(exchange):
            return now
        if self._asked[0] != exchange:
            self._asked = exchange, now
            if self._remote:
                self._answer_roll_call(exchange)
            else:
                self.words[OVERDUE] = exchange
        if not self._remote:
            return self._asked[1] + _LEADER_SECONDS
        answer = self._answer_for(None, exchange)
        if answer.is_complete and answer.absent:
            return now
        return min(now + _ANSWER_CHECK_SECONDS, self._asked[1] + _ANSWER_SECONDS)

    def correct_answers(self) -> None:
        """Ranks here that were absent at a roll call may have joined since."""
        if self._told and (self._exchange, self._remote[0].rank) in self._told:
            self._answer_roll_call(self._exchange)

    def _answer_roll_call(self, exchange: int) -> None:
        """Tell each neighbour who is absent on this side of it, whenever that changes."""
        with self._lock:
            for connection in self._remote:
                answer = self._answer_for(connection.rank, exchange)
                if self._told.get((exchange, connection.rank)) != answer:
                    self._told[exchange, connection.rank] = answer
                    connection.notify(ROLL_CALL, encode_message(answer))

    def _answer_for(self, neighbour: int | None, exchange: int) -> Answer:
        """It leaves out that neighbour's own side. Another that has not answered is absent."""
        others = (each.rank for each in self._remote if each.rank != neighbour)
        answers = [self._heard.get((exchange, r), Answer(exchange, [r], False)) for r in others]
        absent = self._absent_here(exchange) + [rank for each in answers for rank in each.absent]
        return Answer(exchange, absent[:_RANKS_LIMIT], all(each.is_complete for each in answers))

    def _absent_here(self, exchange: int) -> list[int]:
        states = self._host.states if self._host else {self._members.rank: self.state}
        return [rank for rank, state in states.items() if state[PROGRESS] < 2 * exchange - 1]

    def _late_ranks(self, awaited: int) -> list[int]:
        if absent := self._answer_for(None, self._exchange).absent:
            return absent
        # All have joined, so one has stopped since. Follow who waits for whom.
        chain = [self._members.rank]
        following: int | None = awaited
        while following is not None and following not in chain:
            chain.append(following)
            following = self._host.holding_up(following) if self._host else None
        return chain[-1:]
