"""The wire across hosts: one copy crosses to each host's leader, and shared memory fans it out."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from ..errors import SafeprocError
from ._wire import EVERYONE, TROUBLE, Members, Parcel, Parcels, Wire

# Each hop waits this much longer than the one before, whose ranks know better who is late.
_GRACE = 0.25


class HostsWire:
    """`leaders[rank]` leads that rank's host. Only leaders have a wire `across`."""

    def __init__(
        self, members: Members, leaders: Sequence[int], local: Wire, across: Wire | None
    ) -> None:
        self._members, self._rank, self._leaders = members, members.rank, leaders
        self._local, self._across = local, across

    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        leader = self._leaders[self._rank]
        to_host = EVERYONE if to == EVERYONE else self._leaders[to]
        stays = to_host in (EVERYONE, leader)
        wanted = to in (EVERYONE, self._rank)

        near = self._local.exchange(tag, parcel, to if stays else leader, deadline)
        far: Parcels | None = {}
        if self._across is not None:
            leaving = dict(near or {}) | ({} if parcel is None else {self._rank: list(parcel)})
            crossed = self._across.exchange(
                TROUBLE if near is None else tag,
                None if to_host == leader else _bundle(leaving),
                to_host,
                self._members.deadline(deadline) + _GRACE,
            )
            far = None if crossed is None else _unbundle(crossed)
        # The leader's tag carries the other hosts' verdict to its own.
        arriving = _bundle(far or {}) if stays and to != self._rank else None
        verdict = TROUBLE if near is None or far is None else tag
        last = self._members.deadline(deadline) + 2 * _GRACE
        relayed = self._local.exchange(verdict, arriving, to if stays else leader, last)
        if near is None or far is None or relayed is None:
            return None
        return near | far | _unbundle(relayed) if wanted else {}

    def give_up(self, error: SafeprocError) -> None:
        for wire in filter(None, (self._local, self._across)):
            wire.give_up(error)

    def close(self) -> None:
        for wire in filter(None, (self._local, self._across)):
            wire.close()


def _bundle(parcels: Parcels) -> list[Any] | None:
    contents = pickle.dumps({sender: len(frames) for sender, frames in parcels.items()})
    return [contents, *(f for frames in parcels.values() for f in frames)] if parcels else None


def _unbundle(bundles: Parcels) -> Parcels:
    parcels = {}
    for bundle in bundles.values():
        start = 1
        for sender, count in pickle.loads(bundle[0]).items():
            parcels[sender] = bundle[start : start + count]
            start += count
    return parcels
