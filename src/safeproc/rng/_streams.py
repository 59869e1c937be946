"""Streams named by a seed and a key. They are the same in every process, run and release."""

from __future__ import annotations

import hashlib
import operator
from typing import Any, SupportsIndex

import numpy.random  # noqa: F401  seed_globals seeds only what is loaded
import torch

from ..process import checked_seed, seed_generator, seed_globals
from ..tensors import _Device as Device
from ._defaults import generator_device

KeyPart = SupportsIndex | str | bytes | tuple[Any, ...] | list[Any]


def generator(seed: SupportsIndex, *key: KeyPart, device: Device = "cpu") -> torch.Generator:
    """A new generator, at the start of the stream for `seed` and a key such as `"request", 17`.

    Equal arguments give equal streams, and any others give independent ones.
    """
    entropy = _entropy(b"generator", seed, key)
    stream = torch.Generator(generator_device(device))
    seed_generator(stream, entropy)
    return stream


def seed_all(seed: SupportsIndex, *key: KeyPart) -> None:
    """Seed the global generators of torch (every device), numpy and `random`. Starts no GPU.

    Their streams are independent of each other, and of `generator(seed, *key)`.
    """
    seed_globals(_entropy(b"globals", seed, key))


def _entropy(purpose: bytes, seed: SupportsIndex, key: tuple[KeyPart, ...]) -> bytes:
    # generator(0, key) and generator(0, *key) mean the same.
    whole = key[0] if len(key) == 1 and isinstance(key[0], tuple | list) else key
    return hashlib.sha256(purpose + _encode((checked_seed(seed), whole))).digest()


def _encode(part: Any) -> bytes:
    """Each part carries its kind and length, so ("ab", "c"), ("a", "bc"), 1 and "1" all differ."""
    if isinstance(part, str):
        kind, body = b"s", part.encode("utf-8", "surrogatepass")
    elif isinstance(part, bytes):
        kind, body = b"b", part
    elif isinstance(part, tuple | list):
        kind, body = b"t", b"".join(map(_encode, part))
    else:
        try:
            kind, body = b"i", b"%d" % operator.index(part)
        except TypeError:
            raise TypeError(
                f"a key is made of ints, strs, bytes and tuples of them, not {part!r}; "
                "pass str() of it if that is the same in every run, and a device as device="
            ) from None
    return b"%b%d:%b" % (kind, len(body), body)
