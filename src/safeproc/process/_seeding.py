"""Turns entropy into generator state, for `safeproc.rng` and for every child that is started.

This runs around forks, so it takes no lock and touches torch and numpy only where they are loaded.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import operator
import random
import struct
import sys
from typing import TYPE_CHECKING, Any, SupportsIndex

from .._private_torch import is_in_bad_fork

if TYPE_CHECKING:
    import torch

# torch's CPU state: the seed it reports, the words left, "is seeded", the next word, the Mersenne
# words, and then its cached normal samples, which zeros mark as absent.
_MERSENNE_STATE = struct.Struct("=QiiQ624Q40x")
_MERSENNE_WORDS = struct.Struct("<624I")

_children = itertools.count()  # next() on it is atomic
_started = 0  # the same count, for `children_state`
_lineage = b""  # keeps grandchildren apart even if their parents call manual_seed alike


def checked_seed(seed: SupportsIndex) -> int:
    """`seed` as a plain int in the range that every layer agrees on."""
    try:
        value = operator.index(seed)
    except TypeError:
        value = None
    if value is None or isinstance(seed, bool):
        raise TypeError(f"a seed must be an integer, not {type(seed).__name__} ({seed!r})")
    if not 0 <= value < 2**64:
        raise ValueError(f"a seed must be in the range 0 to 2**64 - 1, not {value}")
    return value


def child_entropy() -> bytes:
    """What the next child gives to `seed_globals`. It advances no stream of this process.

    An unseeded generator holds noise, which would make the child differ from run to run. So the
    first half follows torch alone, and the second half follows numpy only if that was seeded.
    """
    global _started
    origin, _started = b"%b/%d/" % (_lineage, number := next(_children)), number + 1
    torch, numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
    if torch:
        # Not .numpy(), which needs numpy, nor bytes(tensor), which takes milliseconds.
        main = bytes(torch.default_generator.get_state().tolist())
    else:
        main = repr(random.getstate()).encode()
    for_numpy = main
    # numpy.random.seed(n) drops the SeedSequence that holds the start-up noise.
    if numpy_random and numpy_random.get_bit_generator().seed_seq is None:
        _, words, position, *_ = numpy_random.get_state()
        for_numpy = b"%b%d" % (words.tobytes(), position)
    return b"".join(hashlib.sha256(origin + state).digest() for state in (main, for_numpy))


def children_state() -> tuple[bytes, int]:
    """What later children's streams depend on, apart from the generators."""
    return _lineage, _started


def set_children_state(lineage: bytes, started: int) -> None:
    global _children, _lineage, _started
    _children, _lineage, _started = itertools.count(started), lineage, started


def seed_globals(entropy: bytes) -> None:
    """Reseed the global generators of torch, numpy and `random` in place."""
    set_children_state(entropy, 0)
    main, for_numpy = entropy[:32], entropy[-32:]
    random.seed(_expand(main, b"random", 32))
    if numpy := sys.modules.get("numpy"):
        with contextlib.suppress(OSError):  # its import takes a descriptor, and seeds it from noise
            numpy.random.seed(struct.unpack("<8I", _expand(for_numpy, b"numpy", 32)))
    if torch := sys.modules.get("torch"):
        seed_generator(torch.default_generator, main)
        seed_accelerators(torch.default_generator.initial_seed())


def seed_generator(generator: torch.Generator, entropy: bytes) -> None:
    """Start `generator` on the stream of `entropy`. The streams never change between releases."""
    # 63 bits, so that initial_seed() fits wherever a user puts it in an int64.
    seed = int.from_bytes(_expand(entropy, b"seed", 8), "little") >> 1
    if generator.device.type != "cpu":
        generator.manual_seed(seed)
        return
    # manual_seed keeps 32 bits on the CPU: among a million streams, a hundred pairs would be equal.
    words = _MERSENNE_WORDS.unpack(_expand(entropy, b"mersenne", _MERSENNE_WORDS.size))
    state = bytearray(_MERSENNE_STATE.pack(seed, 1, 1, 0, *words))
    torch = sys.modules["torch"]
    generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


def seed_accelerators(seed: int) -> None:
    """Seed every device's default generator. torch holds that back until the backend starts."""
    if module := accelerator_module():
        (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)


def accelerator_module() -> Any:
    """`torch.cuda` or its like, if this build has one that this process can use. Starts nothing."""
    torch = sys.modules["torch"]
    device = torch.accelerator.current_accelerator()
    module = device and getattr(torch, device.type, None)
    return None if is_in_bad_fork(module) else module


def _expand(entropy: bytes, purpose: bytes, size: int) -> bytes:
    return hashlib.shake_256(purpose + b":" + entropy).digest(size)
