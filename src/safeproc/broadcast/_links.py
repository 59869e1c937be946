"""Messages between ranks over gloo, with waits that end when a peer dies.

gloo fails the messages that have not begun when a connection breaks, but one that is half across
waits for its timeout. So nothing here waits first for a large message. Its receiver waits for a
small one that follows it, and its sender for a receipt.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import queue
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..codec._memory import unguarded
from ..errors import SafeprocError
from ._wire import Members, Parcel

_FIRST_TAG = 0x5AFE_0000  # far from the tags that users choose
_TAG_STEP = 840  # gloo picks an interface by the tag's remainder, and order holds only within one
_NOTHING = [torch.empty(0, dtype=torch.uint8, device="cpu")]
_FOREVER = datetime.timedelta(days=3650)


@dataclasses.dataclass(slots=True)
class Peer:
    """Receives are posted ahead, for its next note and for the next attachment to one."""

    rank: int
    inbox: memoryview
    attachment: memoryview
    inbox_tensor: list[torch.Tensor]
    receiving: Any = None
    attaching: Any = None
    watched: bool = False
    watcher: threading.Thread | None = None
    to_watch: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)


class Links:
    """To the others of `ranks`. Links that share a group need different lanes."""

    def __init__(self, members: Members, ranks: Sequence[int], lane: int, capacity: int) -> None:
        self._members = members
        tags = (_FIRST_TAG + lane + kind * _TAG_STEP for kind in range(4))
        self._note_tag, self._attachment_tag, self._batch_tag, self._receipt_tag = tags
        self._arrivals: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()
        self._unfinished: list[tuple[int, Any, object]] = []  # each with what keeps its memory
        self.peers = []
        for rank in ranks:
            if rank != members.rank:
                inbox, attachment = (np.zeros(capacity, np.uint8).data for _ in range(2))
                self.peers.append(Peer(rank, inbox, attachment, _as_tensor(inbox)))

    def listen(self, peer: Peer) -> None:
        """The attachment first, so that it cannot be held up behind its note."""
        if peer.attaching is None:
            peer.attaching = self._post(
                _as_tensor(peer.attachment), peer.rank, self._attachment_tag
            )
        if peer.receiving is None:
            peer.receiving = self._post(peer.inbox_tensor, peer.rank, self._note_tag)

    def send_note(self, rank: int, note: Any, attachment: Any = None) -> None:
        if attachment is not None:
            self._expect_receipt(rank)
            self._send(_as_tensor(attachment), rank, self._attachment_tag, attachment)
        self._send(_as_tensor(note), rank, self._note_tag, note)

    def await_notes(self, deadline: float | None) -> Iterator[Peer]:
        """gloo's wait ignores Ctrl-C and other peers' deaths, and breaks the group on a timeout.

        So a thread for each peer does the waiting. Polling instead starves gloo's own thread.
        """
        missing = {peer.rank: peer for peer in self.peers}
        for peer in self.peers:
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
            yield peer

    def accept_attachment(self, peer: Peer, deadline: float | None) -> None:
        """After its note. It stays readable until the caller clears `peer.attaching`."""
        self._finish(peer.attaching, peer.rank, deadline)
        self._send(_NOTHING, peer.rank, self._receipt_tag, None)

    def send_batch(self, rank: int, pieces: Parcel, owner: object) -> None:
        self._expect_receipt(rank)
        for piece in pieces:
            self._send(_as_tensor(piece), rank, self._batch_tag, (piece, owner))
        self._send(_NOTHING, rank, self._batch_tag, None)

    def receive_batches(
        self, rank: int, batches: Sequence[Parcel], deadline: float | None
    ) -> Iterator[Parcel]:
        """Gives each batch once it is filled."""
        posted = [
            [self._post(t, rank, self._batch_tag) for t in (*map(_as_tensor, batch), _NOTHING)]
            for batch in batches
        ]
        for batch, works in zip(batches, posted, strict=True):
            for work in reversed(works):
                self._finish(work, rank, deadline)
            self._send(_NOTHING, rank, self._receipt_tag, None)
            yield batch

    def flush(self, deadline: float | None) -> None:
        for rank, work, _ in self._unfinished:
            self._finish(work, rank, deadline)
        self._unfinished.clear()

    def say_farewell(self, note: bytes) -> None:
        for peer in self.peers:
            with contextlib.suppress(SafeprocError):
                self.send_note(peer.rank, note)
                self._send(_NOTHING, peer.rank, self._receipt_tag, None)  # one may be owed

    def hang_up(self) -> None:
        for peer in self.peers:
            with contextlib.suppress(SafeprocError):
                _hang_up(self._post(_NOTHING, peer.rank, _FIRST_TAG - 1))

    def close(self) -> None:
        """A thread that came back from gloo while Python shuts down would abort the process."""
        for peer in self.peers:
            if peer.watcher is not None:
                peer.to_watch.put(None)
                peer.watcher.join(0.05)
                if peer.watched and peer.watcher.is_alive():
                    _hang_up(peer.receiving)
                peer.watcher.join(1)
        if (group := self._members.group()) is not None:
            # gloo's thread spins for ever on a message whose receive has been dropped.
            pending = [self._unfinished, *((p.receiving, p.attaching) for p in self.peers)]
            weakref.finalize(group, pending.clear).atexit = False

    def _expect_receipt(self, rank: int) -> None:
        self._unfinished.append((rank, self._post(_NOTHING, rank, self._receipt_tag), None))

    def _post(self, tensor: list[torch.Tensor], rank: int, tag: int) -> Any:
        try:
            return self._members.group().recv(tensor, rank, tag)
        except RuntimeError as error:
            raise self._members.gone(rank, error) from None

    def _send(self, tensor: list[torch.Tensor], rank: int, tag: int, owner: object) -> None:
        try:
            self._unfinished.append((rank, self._members.group().send(tensor, rank, tag), owner))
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


def _as_tensor(buffer: Any) -> list[torch.Tensor]:
    return [torch.frombuffer(unguarded(buffer), dtype=torch.uint8)]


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
