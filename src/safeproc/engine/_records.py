"""What `health` and `stats` give."""

from __future__ import annotations

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Health:
    """One rank's state.

    `seconds` is how long it has owed a reply without giving one. `reason` says why it is dead or
    restarting.
    """

    rank: int
    pid: int | None
    state: Literal["idle", "busy", "stalled", "restarting", "dead", "closed"]
    seconds: float = 0.0
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since the launch. A stream is one call."""

    restarts: int
    calls_done: int  # with a result or an error
    calls_waiting: int  # for room, for a restart, or for their ranks' answer
    bytes_waiting: int  # of arguments that a rank has yet to take
    steps: int  # of batched methods
