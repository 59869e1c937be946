"""Finds the late or dead ranks of a group that has no CPU backend, through its store.

A rank that has waited for a while counts up a key of its own. Those whose keys stand still are not
in the wait. The first rank to find that out leaves its error for all others.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from typing import Any

import torch.distributed as dist

from .. import _private_torch as private
from ..errors import BroadcastError, DeadlineError, SafeprocError
from ._transport import Members

BEAT_SECONDS = 0.2

_LISTEN_SECONDS = 3 * BEAT_SECONDS
_STORE_SECONDS = 2.0
_VERDICT = "verdict"


class RollCall:
    """For one wait. Its thread alone uses the store, whose server may be the frozen rank."""

    def __init__(self, members: Members, number: int) -> None:
        self._members, self._number = members, number
        self._verdict: SafeprocError | None = None
        self._asked, self._over = threading.Event(), threading.Event()
        self._cause: str | None = None
        self._thread = threading.Thread(target=self._run, name="safeproc-roll-call", daemon=True)

    def attend(self) -> None:
        """Show that this rank waits. Raises if another has given up."""
        if self._thread.ident is None:
            self._thread.start()
        if self._verdict is not None:
            raise self._verdict

    def ask(self, cause: str | None) -> SafeprocError | None:
        """After the backend's error `cause`, or else the deadline. None if nobody is missing."""
        self._cause = cause
        self._asked.set()
        self.attend()
        self._thread.join(_LISTEN_SECONDS + _STORE_SECONDS)
        return self._verdict

    def close(self) -> None:
        self._over.set()
        self._asked.set()
        if self._thread.is_alive():
            self._thread.join(BEAT_SECONDS)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone
            if (store := private.store_of(self._members.group())) is None:
                return
            # A connection of its own, since NCCL holds the group's while it waits for rank 0.
            store = dist.PrefixStore("safeproc/roll-call", store.clone())  # type: ignore[attr-defined]
            while self._beat(store) and not self._asked.wait(BEAT_SECONDS):
                pass
            if self._verdict is None and not self._over.is_set():
                self._find_silent_ranks(store)

    def _beat(self, store: Any) -> bool:
        """False once there is a verdict on this wait or an earlier one."""
        store.add(str(self._members.rank), 1)
        if store.check([_VERDICT]):
            self._adopt(store.get(_VERDICT))
        return self._verdict is None

    def _find_silent_ranks(self, store: Any) -> None:
        members, until = self._members, time.monotonic() + _LISTEN_SECONDS
        before = {rank: store.add(str(rank), 0) for rank in range(len(members.names))}
        while self._beat(store) and time.monotonic() < until:
            time.sleep(BEAT_SECONDS / 2)
        silent = [rank for rank, count in before.items() if store.add(str(rank), 0) == count]
        if silent and self._verdict is None:
            error = members.gone(silent[0], self._cause) if self._cause else members.late(silent)
            self._adopt(store.compare_set(_VERDICT, b"", pickle.dumps((self._number, error))))

    def _adopt(self, verdict: bytes) -> None:
        number, error = pickle.loads(verdict)
        name = self._members.names[self._members.rank]
        if isinstance(error, DeadlineError) and name in error.ranks:
            error = BroadcastError(f"the other ranks gave up: {error}")
        if number <= self._number:
            self._verdict = error
