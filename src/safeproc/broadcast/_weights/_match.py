"""Whether the ranks' offers fit together, and what each receiver gets. There is no I/O here."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from ._offer import CASTABLE, FUNCTION, SENDER, Box, Entry, Offer

ByKey = dict[str, dict[int, Entry]]  # and then by rank

_SHOWN = 8


class MismatchError(Exception):
    """`rank` is a rank in the group, and `text` completes a sentence that begins with it."""

    def __init__(self, rank: int, text: str) -> None:
        self.rank, self.text = rank, text


@dataclasses.dataclass
class Match:
    held: ByKey
    wanted: ByKey  # in the senders' order; of a receiver's tied entries, only one
    written: dict[int, dict[str, Entry]]  # by receiver, with tied entries
    must_be_equal: dict[int, set[tuple[str, str]]]  # by sender, the keys that a receiver ties


def listed(problems: Sequence[str]) -> str:
    more = f" (and {len(problems) - _SHOWN} more)" * (len(problems) > _SHOWN)
    return "; ".join(problems[:_SHOWN]) + more


def match(offers: Sequence[Offer], exact: bool) -> Match:
    """With `exact`, nothing is cast, and a tie does not make up for a missing name."""
    held = _holders(offers)
    result = Match(held, {key: {} for key in held}, {}, collections.defaultdict(set))
    source = {key: next(iter(holders.values())) for key, holders in held.items()}
    is_batch = any(offer.is_batch for offer in offers)
    for rank, offer in enumerate(offers):
        if offer.role == SENDER:
            continue
        own = _whole_tensors(held, offer) if offer.role == FUNCTION else offer.entries
        fitting = {k: own[k] for k in source if k in own and _fits(own[k], source[k], exact)}
        if problems := _problems(own, source, fitting, offer.strict, is_batch, exact):
            raise MismatchError(rank, f"does not match the source: {listed(problems)}")
        firsts: dict[str, str] = {}  # of each set of tied keys, the one that travels
        for key, entry in fitting.items():
            if (first := firsts.setdefault(entry.tie, key)) == key:
                result.wanted[key][rank] = entry
            else:
                _require_equal(result, rank, first, key)
        tied = {key: own[key] for key in own if own[key].tie in firsts and key not in fitting}
        result.written[rank] = fitting | tied
    return result


def unfilled(own: dict[str, Entry], written: set[str]) -> list[str]:
    """The keys that lack values. An empty shard lacks none, and cannot show what it is tied to."""
    return [key for key, entry in own.items() if key not in written and entry.boxes]


def _holders(offers: Sequence[Offer]) -> ByKey:
    held: ByKey = {}
    for rank, offer in enumerate(offers):
        problems = []
        for key, entry in offer.entries.items() if offer.role == SENDER else ():
            holders = held.setdefault(key, {})
            first = next(iter(holders.values()), entry)
            if (first.shape, first.dtype) == (entry.shape, entry.dtype):
                holders[rank] = entry
            else:
                problems.append(_difference(entry, first, "on the first"))
        if problems:
            raise MismatchError(rank, f"does not match the other senders: {listed(problems)}")
    return held


def _whole_tensors(held: ByKey, offer: Offer) -> dict[str, Entry]:
    entries = {}
    for key, holders in held.items():
        entry = max(holders.values(), key=lambda each: bool(each.boxes))
        whole = Box.whole(entry.shape)
        entries[key] = entry = replace(entry, boxes=(whole,) if whole.elements else ())
        if offer.dtype is not None and entry.dtype in CASTABLE:
            entries[key] = replace(entry, dtype=offer.dtype, itemsize=CASTABLE[offer.dtype])
    return entries


def _fits(ours: Entry, theirs: Entry, exact: bool) -> bool:
    if ours.shape != theirs.shape:
        return False
    return ours.dtype == theirs.dtype or (
        not exact and ours.dtype in CASTABLE and theirs.dtype in CASTABLE
    )


def _problems(
    own: dict[str, Entry],
    source: dict[str, Entry],
    fitting: dict[str, Entry],
    strict: bool,
    is_batch: bool,
    exact: bool,
) -> list[str]:
    # A name that only one side has is no problem where it is tied to one that both have.
    sent_ties = () if exact else {source[key].tie for key in fitting}
    own_ties = () if exact else {entry.tie for entry in fitting.values()}
    unwanted = [k for k, e in source.items() if strict and k not in own and e.tie not in sent_ties]
    missing = [k for k, e in own.items() if k not in source and e.tie not in own_ties]
    missing = [k for k in missing if strict and not is_batch and (exact or own[k].boxes)]
    different = [key for key in source if key in own and key not in fitting]
    # They take turns, so that a wrong prefix shows on both sides.
    keys = itertools.chain(*itertools.zip_longest(different, unwanted, missing))
    problems = [_difference(own.get(key), source.get(key)) for key in keys if key is not None]
    keys_there = {entry.name: key for key, entry in source.items()}
    unclear = (e.name for key, e in own.items() if keys_there.get(e.name, key) != key)
    return problems + [f'{name} differs from another name only by "module"' for name in unclear]


def _difference(ours: Entry | None, theirs: Entry | None, where: str = "at the source") -> str:
    def described(entry: Entry | None) -> str:
        return "missing" if entry is None else f"{entry.dtype} {list(entry.shape)}"

    name = next(entry.name for entry in (ours, theirs) if entry)
    return f"{name} is {described(ours)}, but {described(theirs)} {where}"


def _require_equal(result: Match, receiver: int, first: str, second: str) -> None:
    """The receiver has the two tied, so every sender must have equal values in both."""
    firsts, seconds = result.held[first], result.held[second]
    for rank in firsts | seconds:
        one, other = firsts.get(rank), seconds.get(rank)
        if one is None or other is None or (one.boxes, one.dtype) != (other.boxes, other.dtype):
            text = f"has {first} and {second} tied, but the senders hold them apart; send only one"
            raise MismatchError(receiver, text)
        if one.tie != other.tie and one.boxes:
            result.must_be_equal[rank].add((first, second))
