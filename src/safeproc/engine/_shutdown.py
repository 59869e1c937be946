"""Each rank's progress during a close, and who is to blame if it fails. There is no I/O here."""

from __future__ import annotations

from ..errors import RemoteError
from ._call import Outcome
from ._protocol import CLEANING, VALUE, Reply

_FAIR_SECONDS = 1.0  # a clean-up that began later than this is not blamed for being unfinished


class Shutdown:
    def __init__(self, world_size: int) -> None:
        self.unfinished = set(range(world_size))
        self.failure: Outcome | None = None  # the first
        self._cleaning_since: dict[int, float] = {}

    def note_reply(self, rank: int, reply: Reply, now: float) -> None:
        if reply.status == CLEANING:
            self._cleaning_since[rank] = now
            return
        self.unfinished.discard(rank)
        if reply.status != VALUE and self.failure is None:
            error = RemoteError(f"rank {rank} failed in close: {reply.text}", rank)
            self.failure = Outcome(error=error, cause=reply.body)

    def note_death(self, rank: int, error: BaseException) -> bool:
        """True if the rank died before its clean-up, which is then not at fault."""
        if rank not in self.unfinished:
            return False
        self.unfinished.discard(rank)
        if rank not in self._cleaning_since:
            return True
        self.failure = self.failure or Outcome(error=error)
        return False

    def stuck_ranks(self, now: float) -> list[int]:
        since = self._cleaning_since
        return sorted(r for r in self.unfinished if now - since.get(r, now) > _FAIR_SECONDS)
