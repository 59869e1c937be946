"""The wire over a group's CPU backend, from point-to-point messages of bytes.

A note holds a small parcel whole, in itself or in an attachment. Of a larger parcel, the small
frames travel packed as a bundle, and the large ones go straight from and to their own memory.
"""

from __future__ import annotations

import array
import contextlib
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import SafeprocError
from ..shm._layout import pack_into, packed, packed_size, unpack, unpack_copy
from ._links import Links, Peer
from ._wire import EVERYONE, TROUBLE, Members, Parcel, Parcels

ATTACH_ABOVE = 32 << 10  # a socket takes this much in one write
INLINE_LIMIT = 2 << 20  # up to here, two copies cost less than a second round
BUNDLE_BELOW = 64 << 10
PIECE_SIZE = 16 << 20  # a relay passes one batch on while the next arrives

_NOTE = struct.Struct("QqQQ32x")  # tag, to, kind, size
_NOTHING, _ONE_FRAME, _FRAMES, _BUNDLE_FOLLOWS, _BUNDLE, _FAREWELL = range(6)
_READY = bytes(_NOTE.size)


class GlooWire:
    """Among `ranks`. Wires that share a group need different lanes."""

    def __init__(self, members: Members, ranks: Sequence[int], lane: int) -> None:
        self._members = members
        self._ranks = list(ranks)
        self._outbox = np.zeros(_NOTE.size + INLINE_LIMIT, np.uint8).data
        self._links = Links(members, ranks, lane, len(self._outbox))
        self._peers = self._links.peers
        self._in_transfer = False

    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        links, ours = self._links, (EVERYONE, self._members.rank)
        kind, size, batches = self._stage(parcel)
        self._send_notes(tag, to, kind, size)
        self._await_notes(deadline)

        notes = {peer.rank: _NOTE.unpack_from(peer.inbox) for peer in self._peers}
        senders = [p for p in self._peers if notes[p.rank][2] and notes[p.rank][1] in ours]
        attaching = [peer for peer in senders if _is_attached(*notes[peer.rank][2:])]
        for peer in attaching:
            links.accept_attachment(peer, deadline)
        parcels: Parcels | None = None
        if tag != TROUBLE and all(note[0] == tag for note in notes.values()):
            parcels = {}
            large = [rank for rank, note in notes.items() if note[2] >= _BUNDLE_FOLLOWS]
            if batches or large:
                self._begin_transfer(deadline)
            relayed = to == EVERYONE and len(large) + bool(batches) == 1
            for batch in batches:
                for rank in self._next_hops(self._members.rank, to, relayed):
                    links.send_batch(rank, batch, parcel)
            for peer in senders:
                _, _, kind, size = notes[peer.rank]
                parcels[peer.rank] = self._read(peer, kind, size, relayed, deadline, into)
        links.flush(deadline)
        self._in_transfer = False
        for peer in attaching:
            peer.attaching = None
        for peer in self._peers:
            with contextlib.suppress(SafeprocError):  # it may have left after its last round
                links.listen(peer)  # early, so that the next note need not wait for us
        return parcels

    def _send_notes(self, tag: int, to: int, kind: int, size: int) -> None:
        _NOTE.pack_into(self._outbox, 0, tag, to, kind, size)
        head, whole = self._outbox[: _NOTE.size], self._outbox[: _NOTE.size + size]
        for peer in self._peers:
            self._links.listen(peer)
        for peer in self._peers:
            if to not in (EVERYONE, peer.rank) or kind == _BUNDLE_FOLLOWS:
                self._links.send_note(peer.rank, head)
            elif _is_attached(kind, size):
                self._links.send_note(peer.rank, head, whole[_NOTE.size :])
            else:
                self._links.send_note(peer.rank, whole)

    def _await_notes(self, deadline: float | None) -> None:
        for peer in self._links.await_notes(deadline):
            if _NOTE.unpack_from(peer.inbox)[2] == _FAREWELL:
                # It was never ready, so no bytes will flow. A hang-up would put the blame on us.
                self._in_transfer = False
                raise self._members.farewell(peer.rank, peer.inbox[_NOTE.size :].tobytes())

    def _begin_transfer(self, deadline: float | None) -> None:
        """A second round of notes, since a rank that gave up waiting would not take the bytes."""
        self._in_transfer = True
        for peer in self._peers:
            self._links.listen(peer)
            self._links.send_note(peer.rank, _READY)
        self._await_notes(deadline)

    def _stage(self, parcel: Parcel | None) -> tuple[int, int, list[Parcel]]:
        """Fill the note's body. Gives its kind and size, and the batches that must follow."""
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
        batches = _batches([frame for frame in parcel if len(frame) >= BUNDLE_BELOW])
        if (size := packed_size(bundle)) > INLINE_LIMIT:
            return _BUNDLE_FOLLOWS, size, _batches([packed(bundle)]) + batches
        pack_into(body, bundle)
        return _BUNDLE, size, batches

    def _read(
        self,
        origin: Peer,
        kind: int,
        size: int,
        relayed: bool,
        deadline: float | None,
        into: Parcel | None,
    ) -> list[Any]:
        body = (origin.attachment if _is_attached(kind, size) else origin.inbox[_NOTE.size :])[
            :size
        ]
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
        source, onward = origin, []
        if relayed:
            order = self._rooted_at(origin)
            source = order[(order.index(self._members.rank) - 1) // 2]
            onward = self._next_hops(origin, EVERYONE, relayed)
        for batch in self._links.receive_batches(source, _batches(buffers), deadline):
            for rank in onward:
                self._links.send_batch(rank, batch, None)

    def _rooted_at(self, origin: int) -> list[int]:
        return [origin, *(rank for rank in self._ranks if rank != origin)]

    def _next_hops(self, origin: int, to: int, relayed: bool) -> list[int]:
        """A lone sender's pieces go down a binary tree, which spares its network link."""
        if not relayed:
            return [peer.rank for peer in self._peers if to in (EVERYONE, peer.rank)]
        order = self._rooted_at(origin)
        first = 2 * order.index(self._members.rank) + 1
        return order[first : first + 2]

    def give_up(self, error: SafeprocError) -> None:
        if self._members.group() is None:
            return
        if self._in_transfer:  # no note can get through
            self._links.hang_up()
        else:
            head = _NOTE.pack(TROUBLE, EVERYONE, _FAREWELL, 0)
            self._links.say_farewell(head + pickle.dumps(error))

    def close(self) -> None:
        self._links.close()


def _is_attached(kind: int, size: int) -> bool:
    return size > ATTACH_ABOVE and kind != _BUNDLE_FOLLOWS


def _batches(buffers: Parcel) -> list[Parcel]:
    """The buffers in pieces, and those in runs that end once they reach `PIECE_SIZE`."""
    batches: list[Any] = []
    room = 0
    for buffer in buffers:
        view = memoryview(buffer)
        for start in range(0, len(view), PIECE_SIZE):
            if room <= 0:
                batches.append([])
                room = PIECE_SIZE
            batches[-1].append(piece := view[start : start + PIECE_SIZE])
            room -= len(piece)
    return batches
