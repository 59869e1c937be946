"""One rank's way out, and who is to blame if it does not get there."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ._ledger import NEVER, Call, Ledger
from ._protocol import CLOSE, PING, Death

_FAIR_SECONDS = 1.0  # a clean-up that began later than this is not blamed for being unfinished
_LAST_REPLY_SECONDS = 2.0


class Farewell:
    """A ping waits behind the calls in flight, so that a later fault is the clean-up's own."""

    def __init__(self, rank: int, send: Callable[[Call, int], None]) -> None:
        self.rank, self._send = rank, send
        self._cleaning_since, self._died = NEVER, False
        self._ask(PING)

    def _ask(self, action: int) -> None:
        self._call = Call("close", [self.rank], True, NEVER)
        self._call.with_future()
        self._send(self._call, action)

    @property
    def over(self) -> bool:
        return self._call.done

    @property
    def clean_up_error(self) -> BaseException | None:
        return None if self._cleaning_since == NEVER else self._call.error

    def had_time(self, now: float) -> bool:
        return now - self._cleaning_since > _FAIR_SECONDS

    def advance(self, now: float) -> None:
        if self._cleaning_since == NEVER and self._call.done and not self._died:
            self._cleaning_since = now
            self._ask(CLOSE)

    def note_death(self, death: Death, ledger: Ledger, now: float) -> None:
        self._died = True
        if self._cleaning_since == NEVER:
            logging.getLogger("safeproc").warning("before its clean-up, %s", death.error())
            for call in ledger.calls():
                if self.rank in call.late_ranks():
                    ledger.finish(call, death.error())
        elif death.exitcode == 0:  # its reply may still be on the way
            self._call.echo, self._call.deadline = death.error(), now + _LAST_REPLY_SECONDS
        else:
            ledger.finish(self._call, death.error())
