"""One update, as the exchanges that all ranks go through together."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch

from ...codec import _as_bits as as_bits
from ...errors import BroadcastError
from .. import _call
from .._channel import Channel
from .._device_job import Job
from .._packed import Packed, as_bytes
from .._transport import Into, Outgoing, Transport
from ._manifest import Manifest
from ._match import MismatchError, match
from ._move import OwnRound, own_part
from ._offer import FUNCTION, SENDER, Entry, Offer
from ._plan import make_plan

T = TypeVar("T")

_KEPT_ENTRIES = 1 << 18  # in all the plans that a group keeps
_CHECKSUM_ELEMENTS = 1 << 20


@dataclasses.dataclass
class OwnPlan:
    """What one rank keeps of a plan."""

    rounds: list[OwnRound]
    written: dict[str, Entry]
    must_be_equal: set[tuple[str, str]] | None  # None if no rank has any
    cost: int  # of keeping it; the same on all ranks, so that all forget the same plans


class Session:
    """An update has one batch, or several if a source is a lazy iterable."""

    def __init__(
        self, channel: Channel, transport: Transport, tag: int, deadline: float | None, exact: bool
    ) -> None:
        self.channel, self._call, self._exact = channel, (transport, tag, deadline), exact
        self._offers: dict[bytes, Offer] = {}  # the receivers', by digest
        self._own: tuple[Offer | None, bytes, bytes] = None, b"", b""
        self.version = b""  # pickled
        self.source_buffers: dict[str, object] = {}
        self.is_over = False

    def or_fail_all(self, action: Callable[[], T]) -> T:
        """Run `action` here. If it raises, so do all ranks, at their next exchange."""
        try:
            return action()
        except Exception as error:
            raise self.fail_all(error) from error

    def fail_all(self, error: Exception) -> Exception:
        return _call.refuse(self.channel, *self._call, error)

    def exchange(self, outgoing: Outgoing, into: Into | None = None) -> None:
        _call.exchange(self.channel, *self._call, outgoing, into)

    def run_on_device(self, action: Callable[[Job], object]) -> None:
        _call.run_on_device(self.channel, *self._call, action)

    def agree(
        self, offer: Offer, manifest: Manifest, is_last: bool = True, version: Any = None
    ) -> OwnPlan:
        """The next batch's plan. Only digests travel if the same offers have met before."""
        if self._own[0] is not offer:
            encoded = self.or_fail_all(lambda: msgspec.msgpack.encode(offer))
            self._own = offer, encoded, hashlib.sha256(encoded).digest()
        own = self.or_fail_all(lambda: b"" if version is None else pickle.dumps(version))
        is_sender = offer.role == SENDER
        news = self._gather((self._own[2], is_last, own, manifest.buffers if is_sender else {}))
        digests, lasts, versions, buffers = zip(*news, strict=True)
        self.is_over, self.version = all(lasts), next(filter(None, versions), b"")
        if own and own != self.version:
            self.or_fail_all(lambda: _check_version(version, pickle.loads(self.version)))
        for samples in buffers:
            self.source_buffers |= samples
        plans, key = self.channel.weight_plans, (self._exact, *self.channel.hosts, *digests)
        plan: OwnPlan | None = plans.pop(key, None)
        if plan is None:
            plan = self._make_plan(digests)
            while plans and plan.cost + sum(p.cost for p in plans.values()) > _KEPT_ENTRIES:
                del plans[next(iter(plans))]
        plans[key] = plan
        if (pairs := plan.must_be_equal) is not None:
            self.or_fail_all(lambda: _check_equal(manifest, pairs))
            self.exchange({})
        return plan

    def _gather(self, value: object) -> list[Any]:
        return _call.gather(self.channel, *self._call, value)

    def _make_plan(self, digests: tuple[bytes, ...]) -> OwnPlan:
        channel, me = self.channel, self.channel.rank
        # Replicas have one offer, and a receiver's holds for all batches.
        is_news = digests.index(digests[me]) == me and digests[me] not in self._offers
        known = self._offers.copy()
        for digest, encoded in zip(digests, self._gather(is_news and self._own[1]), strict=True):
            if encoded:
                known[digest] = msgspec.msgpack.decode(encoded, type=Offer)
        self._offers = {digest: offer for digest, offer in known.items() if offer.role != SENDER}
        offers = [known[digest] for digest in digests]
        buckets = [offer.bucket_bytes for offer in offers if offer.role == SENDER]
        if len(buckets) in (0, len(offers)):
            absent = "receive_weights" if buckets else "send_weights"
            raise _call.InStepError(BroadcastError(f"no rank of the group has called {absent}"))
        try:
            matched = match(offers, self._exact)
            for_function = any(offer.role == FUNCTION for offer in offers)
            plan = make_plan(matched, channel.hosts, min(buckets), for_function)
        except MismatchError as error:
            raise self._mismatch(error) from None
        written = matched.written.get(me, {})
        rounds = own_part(plan, me, channel.size, offers[me].entries | written, for_function)
        pairs = matched.must_be_equal[me] if matched.must_be_equal else None
        return OwnPlan(rounds, written, pairs, len(matched.held) + len(plan) + 64)

    def _mismatch(self, error: MismatchError) -> _call.InStepError:
        name = self.channel.names[error.rank]
        return _call.InStepError(BroadcastError(f"rank {name} {error.text}", name))


def _check_version(own: Any, first: Any) -> None:
    """Equal values need not pickle alike, and a tensor's `==` gives no plain answer."""
    if str(own) != str(first):
        raise ValueError(f"it sends version {own!r}, and another sender version {first!r}")


def checksum(tensors: list[torch.Tensor]) -> int:
    total = 0
    for tensor in tensors:
        for start in range(0, tensor.numel(), _CHECKSUM_ELEMENTS):
            stop = min(start + _CHECKSUM_ELEMENTS, tensor.numel())
            (data,) = as_bytes([Packed(tensor.detach(), tensor.dtype, start, stop)])
            total = zlib.crc32(data, total)
    return total


def _check_equal(manifest: Manifest, pairs: set[tuple[str, str]]) -> None:
    for pair in sorted(pairs):
        for tensors in zip(*(manifest.tensors[key] for key in pair), strict=True):
            first, second = (as_bits(t.detach().resolve_conj().resolve_neg()) for t in tensors)
            if not torch.equal(first, second.to(first.device)):
                names = " and ".join(manifest.entries[key].name for key in pair)
                raise ValueError(f"{names} differ here, but a receiver has them tied")
