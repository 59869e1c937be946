"""What a sender and the two kinds of receiver do in a session."""

from __future__ import annotations

import collections
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._call import InStepError
from ._manifest import Manifest
from ._match import listed, unfilled
from ._move import OwnRound, dtype_named, move
from ._offer import FUNCTION, RECEIVER, SENDER, Entry, Offer
from ._session import OwnPlan, Session, checksum


def send(
    session: Session, batches: Iterator[tuple[Manifest, bool]], bucket_bytes: int, version: Any
) -> None:
    is_first = True
    while not session.is_over:
        # Another sender may have more batches than this one.
        manifest, is_last = session.or_fail_all(
            lambda: next(batches, (Manifest(None, False), True))
        )
        offer = Offer(SENDER, manifest.entries, bucket_bytes, not (is_first and is_last))
        for routes in session.agree(offer, manifest, is_last, version).rounds:
            move(session, routes, manifest.tensors.__getitem__)
        is_first = False
        del manifest  # before the source makes its next tensors
    session.exchange({})


class Receiver:
    """`names` are those that have arrived. `has_begun` is true from the first write on."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.odd_buffers: list[str] = []  # non-persistent, and not known to equal the source's
        self.has_begun = False

    def write_in_place(self, session: Session, manifest: Manifest, strict: bool) -> None:
        offer, entries = Offer(RECEIVER, manifest.entries, strict=strict), manifest.entries
        written: set[str] = set()
        changed: list[str] = []
        batches = 0
        while not session.is_over:
            plan = session.agree(offer, manifest)
            batches += 1
            # A tied name in a later batch must bring the values that are there already.
            before = {key: checksum(manifest.tensors[key]) for key in written & plan.written.keys()}
            _mark_as_modified(manifest, plan)
            for routes in plan.rounds:
                self._write(session, routes, manifest)
            changed += (
                key for key, sum in before.items() if sum != checksum(manifest.tensors[key])
            )
            written.update(plan.written)

        def check_all_batches() -> None:
            if changed:
                raise ValueError(
                    f"{' and '.join(sorted(changed))} differ at the source, but are tied here"
                )
            if missing := strict and [entries[key].name for key in unfilled(entries, written)]:
                raise ValueError(f"the source has ended without {listed(missing)}")

        if batches > 1:
            session.or_fail_all(check_all_batches)
        session.exchange({})
        self.names = [e.name for key, e in entries.items() if key in written]
        samples = manifest.buffers.items()
        self.odd_buffers = [k for k, s in samples if not s or s != session.source_buffers.get(k)]

    def _write(self, session: Session, routes: OwnRound, manifest: Manifest) -> None:
        had_begun, self.has_begun = self.has_begun, True
        try:
            move(session, routes, manifest.tensors.__getitem__)
        except InStepError:  # which comes in place of the round's bytes
            self.has_begun = had_begun
            raise

    def feed(self, session: Session, function: Callable[[Any], Any], dtype: str | None) -> None:
        """The function pulls the tensors in. Whatever it does, this rank stays in step."""
        failures: list[BaseException] = []  # of the update, which the function may catch
        arrivals = self._arrivals(session, Offer(FUNCTION, {}, dtype=dtype), failures)
        first = collections.deque(itertools.islice(arrivals, 1))  # a mismatch comes before the call

        def take() -> tuple[str, torch.Tensor] | None:
            if item := first.pop() if first else next(arrivals, None):
                self.has_begun = True
                self.names.append(item[0])
            return item

        def finish() -> None:
            if failures:
                raise failures.pop()
            first.clear()
            collections.deque(arrivals, maxlen=0)

        try:
            result = function(iter(take, None))
            if inspect.isgenerator(result) or inspect.iscoroutine(result):
                result.close()
                raise TypeError("the target must load the tensors before it returns")
        except Exception as error:
            finish()
            raise session.fail_all(error) from error
        finish()
        session.exchange({})

    def _arrivals(
        self, session: Session, offer: Offer, failures: list[BaseException]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        try:
            while not session.is_over:
                yield from _whole_tensors(session, session.agree(offer, Manifest(None, False)))
        except GeneratorExit:
            raise
        except BaseException as error:
            failures.append(error)
            raise


def _whole_tensors(session: Session, plan: OwnPlan) -> Iterator[tuple[str, torch.Tensor]]:
    channel, tensors = session.channel, dict[str, list[torch.Tensor]]()
    last_rounds = {
        piece.key: index
        for index, own in enumerate(plan.rounds)
        for _, pieces in own.routes
        for piece in pieces
    }
    ties = collections.defaultdict(list)  # only the first of each travels
    for key, entry in plan.written.items():
        ties[entry.tie].append(key)
    waiting = collections.deque(ties.values())

    def new(entry: Entry) -> list[torch.Tensor]:
        device = channel.device() if entry.on_device else "cpu"
        return [torch.empty(entry.shape, dtype=dtype_named(entry.dtype), device=device)]

    def complete(rounds_done: int) -> Iterator[tuple[str, torch.Tensor]]:
        while waiting and last_rounds.get(waiting[0][0], -1) < rounds_done:
            keys = waiting.popleft()
            (tensor,) = tensors.pop(keys[0], None) or new(plan.written[keys[0]])
            for key in keys:  # the function may change what it is given
                yield plan.written[key].name, tensor if key == keys[-1] else tensor.clone()

    yield from complete(0)
    for index, own in enumerate(plan.rounds):
        keys = {piece.key for _, pieces in own.routes for piece in pieces} - tensors.keys()
        tensors.update(session.or_fail_all(lambda: {k: new(plan.written[k]) for k in keys}))  # noqa: B023
        move(session, own, tensors.__getitem__)
        yield from complete(index + 1)


def _mark_as_modified(manifest: Manifest, plan: OwnPlan) -> None:
    """Autograd cannot see a write through raw memory. A DTensor counts apart from its shard."""
    tensors = [tensor for key in plan.written for tensor in manifest.tensors[key]]
    tensors += (v for key in plan.written if hasattr(v := manifest.values[key], "to_local"))
    torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])
