"""Which elements go from whom to whom, and in which round. A plan is plain data."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ._match import Match, MismatchError, listed
from ._offer import Box, Entry

Layout = tuple[tuple[int, tuple[Box, ...]], ...]  # the boxes of each rank


class Route(NamedTuple):
    sender: int
    receivers: tuple[int, ...]
    on_device: bool


class Piece(NamedTuple):
    """The elements from `start` to `stop` of a box, in row-major order."""

    key: str
    box: Box
    start: int
    stop: int
    dtype: str  # in which they travel


class Cell(NamedTuple):
    """A box that each rank has all or nothing of."""

    box: Box
    holders: list[int]
    takers: list[int]


Round = dict[Route, list[Piece]]  # at most one bucket on each route


def make_plan(
    matched: Match, hosts: Sequence[int], bucket_bytes: int, for_function: bool
) -> list[Round]:
    """`hosts` has a number for each rank's host.

    No tensor begins before the last round of the one before. So a function gets them in order, and
    `for_function` keeps what it must hold meanwhile to about a bucket and a tensor.
    """
    rounds: list[Round] = []
    cursors: dict[Route, tuple[int, int]] = {}  # the route's last round, and its bytes in that
    loads = collections.Counter[int]()
    floor = whole_bytes = 0
    for key, cells in _cells_by_key(matched).items():
        held, wanted = matched.held[key], matched.wanted[key]
        for cell in cells:
            for (dtype, itemsize, on_device, senders), to in _groups(cell, held, wanted, hosts):
                start, count = 0, cell.box.elements
                while start < count:
                    route = Route(min(senders, key=loads.__getitem__), to, on_device)
                    index, used = max(cursors.get(route, (0, 0)), (floor, 0))
                    if used and used + itemsize > bucket_bytes:
                        index, used = index + 1, 0
                    stop = min(start + max((bucket_bytes - used) // itemsize, 1), count)
                    if index == len(rounds):
                        rounds.append({})
                    piece = Piece(key, cell.box, start, stop, dtype)
                    rounds[index].setdefault(route, []).append(piece)
                    cursors[route] = index, used + (stop - start) * itemsize
                    loads[route.sender] += (stop - start) * itemsize
                    start = stop
        floor = max(floor, len(rounds) - 1)
        if for_function:
            entry = next(iter(held.values()))
            whole_bytes += Box.whole(entry.shape).elements * entry.itemsize
            if whole_bytes >= bucket_bytes:
                floor, whole_bytes = len(rounds), 0
    return rounds


def device_hops(route: Route, hosts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """One receiver on each other host gets the bytes, and passes them on there."""
    nearest = {hosts[route.sender]: route.sender}
    for receiver in route.receivers:
        yield nearest.get(hosts[receiver], route.sender), receiver
        nearest[hosts[receiver]] = receiver


def cells_of(held: Layout, wanted: Layout) -> list[Cell]:
    """Cut along every edge of every box. Only the cells that somebody wants are given."""
    boxes = {box for _, own in held + wanted for box in own}
    sides = zip(*(zip(*box, strict=True) for box in boxes), strict=True)
    edges = [sorted({edge for at, n in side for edge in (at, at + n)}) for side in sides]

    def within(box: Box) -> Iterator[tuple[tuple[int, int], ...]]:
        spans = (
            itertools.pairwise(each[each.index(at) : each.index(at + n) + 1])
            for each, at, n in zip(edges, *box, strict=True)
        )
        return itertools.product(*spans)

    ranks: dict[tuple[tuple[int, int], ...], tuple[list[int], list[int]]] = {}
    for rank, own in wanted:
        for spans in itertools.chain(*map(within, own)):
            ranks.setdefault(spans, ([], []))[1].append(rank)
    for rank, own in held:
        for spans in filter(ranks.__contains__, itertools.chain(*map(within, own))):
            ranks[spans][0].append(rank)
    return [
        Cell(Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans)), *who)
        for spans, who in ranks.items()
    ]


def _cells_by_key(matched: Match) -> dict[str, list[Cell]]:
    known: dict[tuple[Layout, Layout], list[Cell]] = {}  # a model's layers repeat
    result, gaps = {}, collections.defaultdict(list)
    for key, wanted in matched.wanted.items():
        if not wanted:
            continue
        held = tuple((rank, entry.boxes) for rank, entry in matched.held[key].items())
        layouts = held, tuple((rank, entry.boxes) for rank, entry in wanted.items())
        if layouts not in known:
            known[layouts] = cells_of(*layouts)
        result[key] = known[layouts]
        for (offset, size), _, (rank, *_) in [c for c in result[key] if not c.holders][:1]:
            gaps[rank].append(f"{list(size)} at {list(offset)} of {wanted[rank].name}")
    for rank, boxes in gaps.items():
        raise MismatchError(rank, f"needs boxes that no sender offers: {listed(boxes)}")
    return result


def _groups(
    cell: Cell, held: dict[int, Entry], wanted: dict[int, Entry], hosts: Sequence[int]
) -> list[tuple[tuple[str, int, bool, tuple[int, ...]], tuple[int, ...]]]:
    """Receivers that can share a transfer of the cell, each set after what it has in common.

    That is the dtype and item size on the way, whether it stays on devices, and who may send it.
    """
    source, groups = held[cell.holders[0]], collections.defaultdict(list)
    all_on_device = all(held[rank].on_device for rank in cell.holders)
    for rank in cell.takers:
        target = wanted[rank]
        narrow = source if source.itemsize < target.itemsize else target
        near = [each for each in cell.holders if hosts[each] == hosts[rank]]
        on_device = all_on_device and target.on_device
        groups[narrow.dtype, narrow.itemsize, on_device, tuple(near or cell.holders)].append(rank)
    return [(how, tuple(ranks)) for how, ranks in groups.items()]
