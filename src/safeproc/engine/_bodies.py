"""How encoded frames become the body of a message, and frames again."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ..codec import _copy_of as copy_of, _load as load
from ..shm import Arena, Lease
from ._connection import Attachment
from ._protocol import INLINE_LIMIT, Body


def to_body(frames: Sequence[Any], arena: Arena | None) -> Body:
    """A copy, so the frames' tensors may change afterwards."""
    if len(frames) == 1 and len(frames[0]) <= INLINE_LIMIT:
        head: bytes = frames[0]
        return head
    if sum(map(len, frames)) <= INLINE_LIMIT:
        return [*map(bytearray, frames)]
    if arena is not None:
        with contextlib.suppress(OSError):  # there is no room, so the connection carries them
            return arena.put(frames)
    return Attachment(map(copy_of, frames))


def decode(body: Any, device: torch.device | None = None) -> Any:
    """The object in a body that has arrived. A segment has become a `Lease` by then."""
    if type(body) is bytes:
        return load((body,), device)
    if type(body) is int:
        return body
    return load(body.frames() if type(body) is Lease else body, device)
