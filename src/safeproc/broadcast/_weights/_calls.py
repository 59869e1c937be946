"""The public calls of weight updates."""

from __future__ import annotations

import dataclasses
import logging
import operator
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ...errors import BroadcastError, SafeprocError
from .. import _call
from .._channel import Channel, channel_of
from ._manifest import Manifest, batches
from ._match import listed
from ._names import walk
from ._offer import CASTABLE
from ._roles import Receiver, send
from ._session import Session

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Update:
    """The senders' `version`, and the `names` that were written or that a function has taken."""

    version: Any
    names: list[str]


def send_weights(
    source: Any,
    group: Any = None,
    *,
    version: Any = None,
    timeout: float | None = None,
    transport: str = "auto",
    bucket_bytes: int = 16 << 20,
) -> None:
    """Give this rank's part of the weights to the group's ranks that call `receive_weights`.

    `source` is a module, a mapping, or an iterable of (name, tensor) that is read once. Its tensors
    may be plain, DTensors or `Shard`s.
    """
    channel, limit = _channel_for_two_sides(group, timeout), _checked_bucket(bucket_bytes)

    def work(session: Session) -> None:
        send(session, batches(source, channel.device_type, limit), limit, version)

    _run(channel, transport, timeout, _call.WEIGHTS, Receiver(), work)


def receive_weights(
    target: Any,
    group: Any = None,
    *,
    strict: bool = True,
    dtype: torch.dtype | None = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> Update:
    """Take the weights of the group's ranks that call `send_weights`.

    A module or mapping is written in place, in its own float dtypes. Without `strict`, only the
    names that both sides have are. A function is given an iterator of (name, whole tensor), whose
    floats are cast to `dtype` if that is given.
    """
    channel, receiver = _channel_for_two_sides(group, timeout), Receiver()
    in_place = isinstance(target, torch.nn.Module | Mapping)
    if dtype is not None and (in_place or str(dtype) not in CASTABLE):
        raise ValueError(f"dtype is for a function, and one of {', '.join(CASTABLE)}")

    def manifest() -> Manifest:
        if not in_place:
            kind = type(target).__name__
            raise TypeError(f"the target must be a module, a mapping or a function, not a {kind}")
        return Manifest(channel.device_type, writing=True).add_all(walk(target, writing=True))

    def work(session: Session) -> None:
        if callable(target) and not in_place:
            receiver.feed(session, target, None if dtype is None else str(dtype))
        else:
            receiver.write_in_place(session, session.or_fail_all(manifest), bool(strict))

    version = _run(channel, transport, timeout, _call.WEIGHTS, receiver, work)
    if not receiver.names:
        logging.getLogger("safeproc.broadcast").warning("a weight update has brought no tensor")
    return Update(pickle.loads(version) if version else None, receiver.names)


def broadcast_into(
    tree: Tree,
    src: int = 0,
    group: Any = None,
    *,
    group_src: int | None = None,
    timeout: float | None = None,
    transport: str = "auto",
    bucket_bytes: int = 16 << 20,
) -> Tree:
    """Overwrite the tensors of `tree` with the source's, and return `tree`.

    It is a module, a tensor, or mappings and lists of them. Nothing is written unless names,
    shapes and dtypes match on all ranks. The bytes move in pieces of the source's `bucket_bytes`.
    """
    channel, receiver = channel_of(group, timeout), Receiver()
    root, limit = _call.root_of(channel, src, group_src, "src"), _checked_bucket(bucket_bytes)
    writing = root != channel.rank

    def manifest() -> Manifest:
        return Manifest(channel.device_type, writing, shards=False).add_all(walk(tree, writing))

    def work(session: Session) -> None:
        if writing:
            receiver.write_in_place(session, session.or_fail_all(manifest), strict=True)
        else:
            send(session, iter([(session.or_fail_all(manifest), True)]), limit, None)

    if channel.size == 1:
        manifest()  # what would fail among several ranks fails here too
    _run(channel, transport, timeout, _call.INTO + 16 * root, receiver, work)
    return tree


def _channel_for_two_sides(group: Any, timeout: float | None) -> Channel:
    if (channel := channel_of(group, timeout)).size == 1:
        raise BroadcastError("a weight update needs a group of senders and receivers; see join")
    return channel


def _checked_bucket(bucket_bytes: int) -> int:
    if operator.index(bucket_bytes) < 1:
        raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
    return min(operator.index(bucket_bytes), 1 << 62)


def _run(
    channel: Channel,
    transport: str,
    timeout: float | None,
    tag: int,
    receiver: Receiver,
    work: Callable[[Session], None],
) -> Any:
    """Gives the version, pickled, since a failure to load it is this rank's alone."""
    versions = []

    def prepare(channel: Channel, opened: Any, tag: int, deadline: float | None, _: None) -> None:
        work(session := Session(channel, opened, tag, deadline, exact=tag != _call.WEIGHTS))
        versions.append(session.version)

    try:
        _call.run(channel, transport, timeout, tag, None, prepare)
    except SafeprocError as error:
        if receiver.has_begun:
            error.args = (f"{error}; this rank's target is incomplete, and needs another update",)
            error.incomplete = True
        raise
    if receiver.odd_buffers:
        text = (
            "non-persistent buffers are not written, and these differ from the source's or are not "
            f"there: {listed(receiver.odd_buffers)}. After to_empty, compute or send them yourself"
        )
        warnings.warn(text, stacklevel=3)
    return versions[0] if versions else None
