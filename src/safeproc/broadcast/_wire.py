"""What every transport provides: one round in which each rank hears from all the others.

Each rank posts a note with a tag that says which call it is in, and perhaps a parcel. So no rank
finishes a call that another has not joined, and all see it if two ranks disagree. Ranks here are
ranks in the group; `Members.names` has the ones that users see.
"""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from ..errors import BroadcastError, DeadlineError, SafeprocError

EVERYONE = -1
TROUBLE = 0  # the tag of a rank that cannot do its part

Parcel = Sequence[Any]  # flat buffers
Parcels = dict[int, list[Any]]  # by sender


class Wire(Protocol):
    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        """The others' parcels for this rank, or None on all ranks if a tag differs or is TROUBLE.

        `to` is one rank or EVERYONE, and follows from the tag. Received buffers are writable and
        the caller's to keep. `into` offers buffers of the right sizes, which a wire may use.
        After an exception the wire is out of step.
        """

    def give_up(self, error: SafeprocError) -> None:
        """Fail the other ranks' current or next round with `error`."""

    def close(self) -> None: ...


@dataclasses.dataclass
class Members:
    rank: int
    names: Sequence[int]
    group: Callable[[], Any]  # a weak reference: the group's end is what closes the wires
    timeout: float

    def deadline(self, given: float | None) -> float:
        return time.monotonic() + self.timeout if given is None else given

    def late(self, ranks: Iterable[int]) -> DeadlineError:
        names = [self.names[rank] for rank in ranks]
        return DeadlineError(f"the collective timed out waiting for ranks {names}", names)

    def gone(self, rank: int, how: object) -> BroadcastError:
        return BroadcastError(f"rank {self.names[rank]} is gone: {how}", self.names[rank])

    def farewell(self, rank: int, pickled: bytes) -> SafeprocError:
        """What to raise here, given the error with which `rank` gave up."""
        error: SafeprocError = pickle.loads(pickled)
        if isinstance(error, DeadlineError) and self.names[self.rank] in error.ranks:
            return BroadcastError(f"rank {self.names[rank]} gave up: {error}", self.names[rank])
        return error
