"""The transport over shared memory, gloo, or both: an exchange along the edges of a tree.

The ranks of a host hang on their leader, and the leaders form a binary tree over gloo. A rank hears
from its children, tells its parent, hears from it, and tells its children. So an exchange takes two
headers for each edge, and a rank has at most three gloo connections, however many ranks there are.
Small payloads ride in the headers. Large ones follow, once all ranks are known to agree.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import SafeprocError
from ..shm import allocate
from ._gloo import GlooConnection
from ._monitor import Monitor
from ._packed import as_bytes, fill, room_for
from ._ring import chunk_size
from ._shm import ALARM, PROGRESS, WAITING_FOR, Host, ShmConnection
from ._transport import (
    BATCH_SIZE,
    EVERYONE,
    FAILED,
    INLINE_LIMIT,
    MESSAGE_LIMIT,
    Buffers,
    Header,
    Incoming,
    Into,
    Members,
    Outgoing,
    Payload,
    To,
    decode_message,
    delivery_order,
    encode_message,
    header_of,
    split,
)
from ._wait import SPINS, Spinner, sleep_until

_CLOSE_SECONDS = 0.5
_NO_FRAMES: Incoming = {}
_NO_PAYLOADS: list[Payload] = []

Connection = ShmConnection | GlooConnection


def routes(rank: int, leaders: Sequence[int]) -> tuple[list[int], list[int]]:
    """The neighbours of `rank` with its parent last, and the neighbour that leads to each rank.

    `leaders` has each rank's leader. The root and its last child are each other's parents, so two
    ranks swap their headers at the same time.
    """
    if leaders[rank] != rank:
        return [leaders[rank]], [rank if r == rank else leaders[rank] for r in range(len(leaders))]
    heads = sorted(set(leaders))
    place = heads.index(rank)
    parents = [heads[(place - 1) // 2]] if place else []
    toward: dict[int, int] = {}
    for index, head in enumerate(heads):
        above = (index - 1) // 2
        if index <= place or above < place:
            toward[head] = parents[0] if parents else rank
        else:
            toward[head] = head if above == place else toward[heads[above]]
    local = [each for each, leader in enumerate(leaders) if leader == rank != each]
    hops = [each if leader == rank else toward[leader] for each, leader in enumerate(leaders)]
    return [*local, *heads[2 * place + 1 : 2 * place + 3], *parents], hops


def _ranks(to: To) -> tuple[int, ...]:
    return (to,) if isinstance(to, int) else to


class TreeTransport:
    """`host` has the ranks that share this one's leader, if there are any. `tag` is gloo's."""

    def __init__(
        self, members: Members, leaders: Sequence[int], host: Host | None, tag: int
    ) -> None:
        self._rank = members.rank
        self._rings = host.rings if host else {}
        self._local = host.connections if host else {}
        neighbours, self._toward = routes(members.rank, leaders)
        self._remote = [GlooConnection(members, r, tag) for r in neighbours if r not in self._local]
        self._connections: dict[int, Any] = self._local | {c.rank: c for c in self._remote}
        *children, parent = (self._connections[rank] for rank in neighbours)
        self._is_at_centre = members.rank in (0, routes(0, leaders)[0][-1])
        self._monitor = Monitor(members, host, self._remote)
        self._words, self._state = self._monitor.words, self._monitor.state
        self._place = members.rank, parent, children, self._state
        has_own_core = host is not None and host.has_a_core_each()
        self._spinner = Spinner(has_own_core)
        self._spins = range(SPINS if has_own_core and not self._remote else 1)
        for connection in self._remote:
            connection.start(self._monitor)

    def exchange(
        self, tag: int, outgoing: Outgoing, deadline: float | None, into: Into | None = None
    ) -> Incoming | None:
        me, parent, children, state = self._place
        self._monitor.deadline = deadline
        if self._words[ALARM]:
            self._monitor.raise_failure()
        state[PROGRESS] = progress = state[PROGRESS] + 1
        header: Any
        if not outgoing:
            header = tag, _NO_FRAMES, _NO_PAYLOADS
        elif type(frames := outgoing.get(EVERYONE)) is tuple and len(frames[0]) <= INLINE_LIMIT:
            header = tag, {me: frames}, _NO_PAYLOADS  # a pickle with no buffers beside it
        else:
            header = header_of(tag, me, outgoing)

        if children or len(message := encode_message(header)) > MESSAGE_LIMIT:
            agreed, incoming, payloads = self._relay_headers(*header)
        else:  # the same for a leaf, in fewer steps
            parent.send(message)
            take = parent.take
            for _ in self._spins:
                if take(False):
                    break
            else:
                self._wait(parent)
            if type(reply := decode_message(parent.read())) is int:
                reply = self._receive_long(parent, reply)
            agreed, incoming, payloads = reply
        agree = agreed == tag != FAILED
        if agree and (payloads or header[2]):
            self._deliver(payloads + header[2], outgoing, into, incoming)
        if self._remote:
            self._monitor.correct_answers()
            for connection in self._remote:
                connection.finish_sends(deadline, self._monitor.check)
        state[PROGRESS] = progress + 1
        return incoming if agree else None

    def _relay_headers(self, tag: int, common: Incoming, payloads: list[Payload]) -> Header:
        """All that the neighbours say, as one header. Its tag is FAILED unless all have `tag`."""
        _, parent, children, _ = self._place
        toward, heard = self._toward, {}
        passing: list[Payload] = []

        def hear(header: Header) -> None:
            nonlocal tag
            tag = tag if header[0] == tag else FAILED
            heard.update(header[1])
            passing.extend(header[2])

        def message_for(rank: int) -> bytes:
            """What comes from this side of that neighbour, and has a receiver on its side."""
            news = common | {origin: f for origin, f in heard.items() if toward[origin] != rank}
            onward = [
                each
                for each in payloads + passing
                if toward[each.origin] != rank
                and (each.to == EVERYONE or any(toward[to] == rank for to in _ranks(each.to)))
            ]
            return encode_message((tag, news, onward))

        for child in children:
            hear(self._receive(child))
        message = message_for(parent.rank)
        if self._is_at_centre and len(message) > MESSAGE_LIMIT:
            hear(self._swap_at_length(parent, message))
        else:
            self._send(parent, message)
            hear(self._receive(parent))
        for child in children:
            self._send(child, message_for(child.rank))
        return tag, heard, passing

    def _send(self, connection: Connection, message: bytes) -> None:
        if len(message) <= MESSAGE_LIMIT:
            connection.send(message)
        else:
            connection.send(encode_message(len(message)))
            self._stream([message], len(message), None, [connection])

    def _receive(self, connection: Connection) -> Any:
        self._wait(connection)
        header = decode_message(connection.read())
        return self._receive_long(connection, header) if type(header) is int else header

    def _receive_long(self, connection: Connection, size: int) -> Any:
        self._stream(block := allocate([size]), size, connection, [])
        return decode_message(block[0])

    def _swap_at_length(self, parent: Connection, message: bytes) -> Any:
        """The parent sends at the same time, so take its header before any signal of a stream."""
        parent.send(encode_message(len(message)))
        self._wait(parent)
        header = decode_message(parent.read())
        if type(header) is int and self._rank == 0:
            header = self._receive_long(parent, header)
        self._stream([message], len(message), None, [parent])
        return self._receive_long(parent, header) if type(header) is int else header

    def _wait(self, connection: Connection) -> None:
        take = connection.take
        for _ in self._spins:
            if take(False):
                return
        check = functools.partial(self._monitor.check, connection)
        if type(connection) is ShmConnection:
            self._spinner.wait(take, check)
        else:  # staying awake would starve gloo's own threads
            sleep_until(take, check, time.monotonic())
        self._state[WAITING_FOR] = 0

    def _deliver(
        self, payloads: list[Payload], outgoing: Outgoing, into: Into | None, incoming: Incoming
    ) -> None:
        me = self._rank
        if len(payloads) > 1:
            payloads.sort(key=lambda each: delivery_order(each.origin, each.to, len(self._toward)))
        for payload in payloads:
            origin, to = payload.origin, payload.to
            if not payload.size:
                if to == me:
                    incoming[origin] = payload.frames
                continue
            source = None if origin == me else self._next_hop(origin)
            sinks = self._sinks(to, source)
            if isinstance(to, tuple):
                buffers = outgoing[to] if source is None else (into or {}).get((origin, to))
                if buffers or sinks:
                    buffers = buffers or allocate(payload.sizes)
                    self._stream_packed(buffers, payload.size, source, sinks)
            elif source is None:
                self._stream(outgoing[to], payload.size, source, sinks)
            elif (is_ours := to in (EVERYONE, me)) or sinks:
                self._stream(buffers := allocate(payload.sizes), payload.size, source, sinks)
                if is_ours:
                    incoming[origin] = [*buffers]
            buffers = ()  # so that the pool can give the same memory to the next payload

    def _sinks(self, to: To, source: Any) -> list[Connection]:
        """Where a payload goes from here. A writer on this host reaches its other ranks itself."""
        hops: Iterable[Connection] = self._connections.values()
        if to != EVERYONE:
            hops = dict.fromkeys(self._next_hop(rank) for rank in _ranks(to) if rank != self._rank)
        if type(source) is ShmConnection:
            return [each for each in self._remote if each in hops]
        return [each for each in hops if each is not source]

    def _stream_packed(self, buffers: Buffers, size: int, source: Any, sinks: list[Any]) -> None:
        """Like `_stream`, with real bytes in place of each `Packed` unless only a ring sees it."""
        chunk = chunk_size(4 * size)  # each costs several calls to torch, so they are fewer
        if source is None:
            is_local = all(type(sink) is ShmConnection for sink in sinks)
            self._stream(buffers if is_local else as_bytes(buffers), size, source, sinks, chunk)
        elif type(source) is ShmConnection and not sinks:
            self._stream(buffers, size, source, sinks, chunk)
        else:
            self._stream(frames := room_for(buffers), size, source, sinks, chunk)
            fill(buffers, frames)

    def _next_hop(self, rank: int) -> Any:
        return self._connections[rank if rank in self._local else self._toward[rank]]

    def _stream(
        self, buffers: Buffers, size: int, source: Any, sinks: list[Any], chunk: int = 0
    ) -> None:
        """Fill the buffers from `source` unless it is None, and pass each batch on as it comes."""
        batches: Iterable[Buffers] = (buffers,) if size < BATCH_SIZE else split(buffers, BATCH_SIZE)
        chunk = chunk or chunk_size(size)
        if type(source) is ShmConnection:
            batches = self._rings[source.rank].read(batches, chunk, source, self._wait)
        elif source is not None:
            batches = source.receive_batches(batches, self._wait)
        readers = []
        for sink in sinks:
            if type(sink) is ShmConnection:
                readers.append(sink)
            else:
                batches = sink.send_batches(batches, self._wait)
        if readers:
            batches = self._rings[self._rank].write(batches, size, chunk, readers, self._wait)
        for _ in batches:
            pass

    def abort(self, error: SafeprocError) -> None:
        self._monitor.abort(error)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        for connection in self._remote:
            connection.begin_close()
        for connection in self._remote:
            connection.finish_close(deadline)
