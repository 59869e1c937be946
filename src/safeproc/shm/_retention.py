"""How much memory is kept for the next message, for how long, and the thread that gives it back."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
import weakref
from typing import Protocol

from ..process import TRIMMER_THREAD, usable_memory

MIN_KEEP_SECONDS, MAX_KEEP_SECONDS = 1.5, 600.0
KEEP_PAUSES = 3  # a program that holds one result while it takes the next needs more than two
MEMORY_SHARE = 8
TRIM_SECONDS = 1.0


def size_class(size: int) -> int:
    """At most a quarter more than `size`, so that messages of about one size share memory."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def cap() -> int:
    """The most bytes that a pool or an arena keeps for later."""
    return _cap_in(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _cap_in(second: int) -> int:
    """A limit can change, but reading it costs as much as a message."""
    return usable_memory() // MEMORY_SHARE


class Demand:
    """Learns from the pauses between a program's messages how long each size is worth keeping."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[float, float]] = {}  # the last use, and the seconds to keep

    def record(self, size: int, now: float) -> float:
        """Returns the time until which memory of this size should stay."""
        last, keep = self._sizes.get(size, (now, MIN_KEEP_SECONDS))
        if (pause := now - last) > MAX_KEEP_SECONDS:
            keep = MIN_KEEP_SECONDS
        elif KEEP_PAUSES * pause > keep:
            keep = min(KEEP_PAUSES * pause, MAX_KEEP_SECONDS)
        self._sizes[size] = now, keep
        return now + keep

    def largest(self, now: float) -> int:
        wanted = [size for size, (last, keep) in self._sizes.copy().items() if last + keep > now]
        return max((size for size in wanted if size <= cap()), default=0)


class Holder(Protocol):
    def trim(self, now: float) -> None:
        """Give back what is not wanted at the time `now`."""

    def is_empty(self) -> bool: ...


_holders: weakref.WeakKeyDictionary[Holder, None] = weakref.WeakKeyDictionary()
_trimming = threading.Lock()  # held while the thread runs
_looking = threading.Lock()  # held for one pass over the holders


def trim_later(holder: Holder) -> None:
    """Call this after taking more memory."""
    _holders[holder] = None
    if _trimming.acquire(False):
        try:
            threading.Thread(target=_trim_until_empty, name=TRIMMER_THREAD, daemon=True).start()
        except RuntimeError:  # the next call tries again, and until then the cap holds
            _trimming.release()


def empty_pool() -> None:
    """Give back the memory that this process keeps for large messages. Results stay valid."""
    _cap_in.cache_clear()
    _trim(math.inf)


def _trim(now: float) -> None:
    """Passes take turns, since each skips a holder that is locked, also by another pass."""
    has_turn = _looking.acquire(timeout=TRIM_SECONDS)  # its holder may be below a signal handler
    try:
        for holder in _in_use():
            holder.trim(now)
    finally:
        if has_turn:
            _looking.release()


def _in_use() -> list[Holder]:
    holders = (reference() for reference in _holders.keyrefs())
    return [holder for holder in holders if holder is not None and not holder.is_empty()]


def _trim_until_empty() -> None:
    # It looks again after letting go of the lock, since `trim_later` may have just found it taken.
    while True:
        time.sleep(TRIM_SECONDS)
        try:
            _trim(time.monotonic())
        finally:
            _trimming.release()
        if not (_in_use() and _trimming.acquire(False)):
            return


def _after_fork() -> None:
    global _trimming, _looking
    _trimming, _looking = threading.Lock(), threading.Lock()
    _trim(math.inf)  # a child that kept the pool would make its parent copy every page


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
