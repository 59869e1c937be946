"""The wire over a group's CPU backend, from point-to-point messages of bytes.

A note is one message that can hold a small parcel whole. Of a larger parcel, the small frames
travel packed as a bundle, and the large ones go straight from and to their own memory.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import datetime
import pickle
import queue
import struct
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..codec._memory import unguarded
from ..errors import SafeprocError
from ..shm._layout import pack_into, packed, packed_size, unpack, unpack_copy
from ._wire import EVERYONE, TROUBLE, Members, Parcel, Parcels

INLINE_LIMIT = 2 << 20  # up to here, two copies cost less than a second message
BUNDLE_BELOW = 64 << 10
PIECE_SIZE = 16 << 20  # a relay passes one piece on while the next arrives

_NOTE = struct.Struct("QqQQ32x")  # tag, to, kind, size
_NOTHING, _ONE_FRAME, _FRAMES, _BUNDLE_FOLLOWS, _BUNDLE, _FAREWELL = range(6)
_READY = bytes(_NOTE.size)
_FIRST_TAG = 0x5AFE_0000  # far from the tags that users choose
_FOREVER = datetime.timedelta(days=3650)


@dataclasses.dataclass(slots=True)
class _Peer:
    rank: int
    inbox: memoryview
    tensor: list[torch.Tensor]
    receiving: Any = None
    watched: bool = False
    watcher: threading.Thread | None = None
    to_watch: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)


def _as_tensor(buffer: Any) -> list[torch.Tensor]:
    return [torch.frombuffer(unguarded(buffer), dtype=torch.uint8)]


class GlooWire:
    """Among `ranks`. Wires that share a group need different lanes."""

    def __init__(self, members: Members, ranks: Sequence[int], lane: int) -> None:
        self._members = members
        self._ranks = list(ranks)
        self._note_tag, self._body_tag = _FIRST_TAG + 2 * lane, _FIRST_TAG + 2 * lane + 1
        self._arrivals: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()
        self._outbox = np.zeros(_NOTE.size + INLINE_LIMIT, np.uint8).data
        self._peers = []
        for rank in ranks:
            if rank != members.rank:
                inbox = np.zeros(len(self._outbox), np.uint8).data
                self._peers.append(_Peer(rank, inbox, _as_tensor(inbox)))
        self._sending: list[tuple[int, Any, object]] = []  # each with what keeps its memory alive
        self._in_transfer = False

    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        group = self._members.group()
        kind, size, pieces = self._stage(parcel)
        _NOTE.pack_into(self._outbox, 0, tag, to, kind, size)
        whole = _NOTE.size + size * (kind != _BUNDLE_FOLLOWS)
        for peer in self._peers:
            self._listen(group, peer)
        for peer in self._peers:
            length = whole if to in (EVERYONE, peer.rank) else _NOTE.size
            self._send(group, self._outbox[:length], peer.rank, self._note_tag, parcel)
        self._await_notes(deadline)

        notes = {peer.rank: _NOTE.unpack_from(peer.inbox) for peer in self._peers}
        parcels: Parcels | None = None
        if tag != TROUBLE and all(note[0] == tag for note in notes.values()):
            parcels = {}
            large = [rank for rank, note in notes.items() if note[2] >= _BUNDLE_FOLLOWS]
            if pieces or large:
                self._begin_transfer(group, deadline)
            relayed = to == EVERYONE and len(large) + bool(pieces) == 1
            for piece in pieces:
                for rank in self._next_hops(self._members.rank, to, relayed):
                    self._send(group, piece, rank, self._body_tag, parcel)
            for peer in self._peers:
                _, their_to, kind, size = notes[peer.rank]
                if kind and their_to in (EVERYONE, self._members.rank):
                    parcels[peer.rank] = self._read(peer, kind, size, relayed, deadline, into)
        for rank, work, _ in self._sending:
            self._finish(work, rank, deadline)
        self._sending.clear()
        self._in_transfer = False
        for peer in self._peers:
            with contextlib.suppress(SafeprocError):  # it may have left after its last round
                self._listen(group, peer)  # early, so that the next note need not wait for us
        return parcels

    def _begin_transfer(self, group: Any, deadline: float | None) -> None:
        """A second round of notes, since a rank that gave up waiting would not take the bytes."""
        self._in_transfer = True
        for peer in self._peers:
            self._listen(group, peer)
            self._send(group, _READY, peer.rank, self._note_tag, None)
        self._await_notes(deadline)

    def _stage(self, parcel: Parcel | None) -> tuple[int, int, list[Any]]:
        """Fill the note's body. Gives its kind and size, and the pieces that must follow."""
        if parcel is None:
            return _NOTHING, 0, []
        body = self._outbox[_NOTE.size :]
        if len(parcel) == 1 and (size := len(parcel[0])) <= INLINE_LIMIT:
            body[:size] = parcel[0]
            return _ONE_FRAME, size, []
        if (size := packed_size(parcel)) <= INLINE_LIMIT:
            pack_into(body, parcel)
            return _FRAMES, size, []
        sizes = array.array("Q", map(len, parcel)).tobytes()
        bundle = [sizes, *(frame for frame in parcel if len(frame) < BUNDLE_BELOW)]
        pieces = [p for frame in parcel if len(frame) >= BUNDLE_BELOW for p in _pieces(frame)]
        if (size := packed_size(bundle)) > INLINE_LIMIT:
            return _BUNDLE_FOLLOWS, size, [*_pieces(packed(bundle)), *pieces]
        pack_into(body, bundle)
        return _BUNDLE, size, pieces

    def _read(
        self,
        origin: _Peer,
        kind: int,
        size: int,
        relayed: bool,
        deadline: float | None,
        into: Parcel | None,
    ) -> list[Any]:
        body = origin.inbox[_NOTE.size : _NOTE.size + size]
        if kind == _ONE_FRAME:
            return [body.tobytes()]
        if kind == _FRAMES:
            return unpack_copy(body)
        if kind == _BUNDLE:
            sizes, *small = unpack_copy(body)
        else:
            block = np.empty(size, np.uint8).data
            self._receive([block], origin.rank, relayed, deadline)
            sizes, *small = unpack(block)
        small.reverse()
        frames = [
            # numpy asks for huge pages, which makes new memory several times cheaper than torch's.
            small.pop() if n < BUNDLE_BELOW else into[i] if into else np.empty(n, np.uint8).data
            for i, n in enumerate(sizes.cast("Q"))
        ]
        large = [frame for frame in frames if len(frame) >= BUNDLE_BELOW]
        self._receive(large, origin.rank, relayed, deadline)
        return frames

    def _receive(self, buffers: Parcel, origin: int, relayed: bool, deadline: float | None) -> None:
        group, source, onward = self._members.group(), origin, []
        if relayed:
            order = self._rooted_at(origin)
            source = order[(order.index(self._members.rank) - 1) // 2]
            onward = self._next_hops(origin, EVERYONE, relayed)
        pieces = [piece for buffer in buffers for piece in _pieces(buffer)]
        try:
            works = [group.recv(_as_tensor(piece), source, self._body_tag) for piece in pieces]
        except RuntimeError as error:
            raise self._members.gone(source, error) from None
        for piece, work in zip(pieces, works, strict=True):
            self._finish(work, source, deadline)
            for rank in onward:
                self._send(group, piece, rank, self._body_tag, None)

    def _rooted_at(self, origin: int) -> list[int]:
        return [origin, *(rank for rank in self._ranks if rank != origin)]

    def _next_hops(self, origin: int, to: int, relayed: bool) -> list[int]:
        """A lone sender's pieces go down a binary tree, which spares its network link."""
        if not relayed:
            return [peer.rank for peer in self._peers if to in (EVERYONE, peer.rank)]
        order = self._rooted_at(origin)
        first = 2 * order.index(self._members.rank) + 1
        return order[first : first + 2]

    def _listen(self, group: Any, peer: _Peer) -> None:
        try:
            if peer.receiving is None:
                peer.receiving = group.recv(peer.tensor, peer.rank, self._note_tag)
        except RuntimeError as error:
            raise self._members.gone(peer.rank, error) from None

    def _send(self, group: Any, buffer: Any, rank: int, tag: int, owner: object) -> None:
        try:
            self._sending.append((rank, group.send(_as_tensor(buffer), rank, tag), (buffer, owner)))
        except RuntimeError as error:
            raise self._members.gone(rank, error) from None

    def _finish(self, work: Any, rank: int, deadline: float | None) -> None:
        try:
            if deadline is None:
                work.wait()
            else:
                work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise self._members.late([rank]) from None
            raise self._members.gone(rank, error) from None

    def _await_notes(self, deadline: float | None) -> None:
        """gloo's wait ignores Ctrl-C and other peers' deaths, and breaks the group on a timeout.

        So a thread for each peer does the waiting. Polling instead starves gloo's own thread.
        """
        missing = {peer.rank: peer for peer in self._peers}
        for peer in self._peers:
            if peer.watcher is None:
                arguments = peer.rank, peer.to_watch, self._arrivals
                peer.watcher = threading.Thread(
                    None, _watch, "safeproc-gloo", arguments, daemon=True
                )
                peer.watcher.start()
            peer.watched = True
            peer.to_watch.put(peer.receiving)
        deadline = self._members.deadline(deadline)
        while missing:
            try:
                rank, error = self._arrivals.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise self._members.late(missing) from None
            if error is not None:
                raise self._members.gone(rank, error)
            peer = missing.pop(rank)
            peer.receiving, peer.watched = None, False
            if _NOTE.unpack_from(peer.inbox)[2] == _FAREWELL:
                # It was never ready, so no bytes will flow. A hang-up would put the blame on us.
                self._in_transfer = False
                raise self._members.farewell(rank, peer.inbox[_NOTE.size :].tobytes())

    def give_up(self, error: SafeprocError) -> None:
        group = self._members.group()
        if group is None:
            return
        note = _NOTE.pack(TROUBLE, EVERYONE, _FAREWELL, 0) + pickle.dumps(error)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError, SafeprocError):
                if self._in_transfer:  # no note can get through, so close the connections
                    _hang_up(group.recv(peer.tensor, peer.rank, _FIRST_TAG - 1))
                else:
                    self._send(group, note, peer.rank, self._note_tag, None)

    def close(self) -> None:
        """A thread that came back from gloo while Python shuts down would abort the process."""
        for peer in self._peers:
            if peer.watcher is not None:
                peer.to_watch.put(None)
                peer.watcher.join(0.05)
                if peer.watched and peer.watcher.is_alive():
                    _hang_up(peer.receiving)
                peer.watcher.join(1)
        if (group := self._members.group()) is not None:
            # gloo's thread spins for ever on a message whose receive has been dropped.
            pending = [self._sending, *(peer.receiving for peer in self._peers)]
            weakref.finalize(group, pending.clear).atexit = False


def _pieces(buffer: Any) -> list[memoryview]:
    view = memoryview(buffer)
    return [view[start : start + PIECE_SIZE] for start in range(0, len(view), PIECE_SIZE)]


def _watch(rank: int, works: queue.SimpleQueue[Any], arrivals: queue.SimpleQueue[Any]) -> None:
    while (work := works.get()) is not None:
        failure = None
        try:
            work.wait(_FOREVER)
        except RuntimeError as error:
            failure = str(error)
        del work
        arrivals.put((rank, failure))


def _hang_up(pending: Any) -> None:
    """When a wait times out, gloo closes all the group's connections."""
    with contextlib.suppress(RuntimeError):
        pending.wait(datetime.timedelta(milliseconds=1))
