"""The one way in which a rank waits: awake when a message is due, and otherwise asleep."""

from __future__ import annotations

import collections
import datetime
import math
import numbers
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import _private_torch as private
from ..codec import _dump as dump, _load as load
from ..process import libc
from ._transport import decode_message, encode_message

Take = Callable[..., bool]  # like a semaphore's acquire(block, timeout)
Check = Callable[[float], float]  # raises, or gives a deadline, for a wait that began at that time

FIRST_CHECK_SECONDS, CHECK_SECONDS = 0.01, 0.25
SPINS = 1000  # tries before a wait begins; more would starve a peer that is on the same core

_AWAKE_SECONDS = 0.001  # at the start of a wait, and on either side of the time a message is due
_MAX_AWAKE_SECONDS = 0.008
_MAX_STEP_SECONDS = 0.25  # beside a longer pause, the time to wake up does not matter
_WARM_UP_SECONDS = 100e-6


def sleep_until(take: Take, check: Check, started: float) -> None:
    """Until `take` succeeds. `check` runs often at first, and then four times a second."""
    pause = FIRST_CHECK_SECONDS
    while not take(True, pause):
        left = check(started) - time.monotonic()
        pause = max(min(2 * pause, CHECK_SECONDS, left), 0.001)


class Spinner:
    """Stays awake for a peer on this host, since waking a core costs as much as a small message.

    It remembers how long recent waits took, and sleeps through the part that none of them ended in.
    """

    def __init__(self, has_own_core: bool) -> None:
        self._has_own_core = has_own_core
        self._recent: collections.deque[float] = collections.deque(maxlen=8)
        with private.without_modes():
            tensor = torch.zeros(2, dtype=torch.int64, device="cpu")
            frames = dump({"step": [1000, 0.5, "a", None], "tensor": tensor})
        self._sample = encode_message((0, {0: frames}, []))

    def wait(self, take: Take, check: Check) -> None:
        started = time.monotonic()
        if self._stay_awake(take, started + _AWAKE_SECONDS):
            return
        if not (self._recent and self._await_step(take, started)):
            sleep_until(take, check, started)
        if self._has_own_core:
            self._recent.append(time.monotonic() - started)

    def _await_step(self, take: Take, started: float) -> bool:
        recent = sorted(self._recent)
        if recent[len(recent) // 2] > _MAX_STEP_SECONDS:
            return False
        # One wait that was much shorter or longer than the others does not count.
        odd = len(recent) > 3
        early = started + 0.9 * recent[odd] - _AWAKE_SECONDS
        late = min(started + 1.1 * recent[-1 - odd] + _AWAKE_SECONDS, early + _MAX_AWAKE_SECONDS)
        return take(True, max(early - time.monotonic(), 0)) or self._stay_awake(take, late)

    def _stay_awake(self, take: Take, until: float) -> bool:
        give_way, warm_at = libc().sched_yield, time.monotonic() + _WARM_UP_SECONDS
        while not take(False):
            now = time.monotonic()
            if now > until:
                return False
            if now > warm_at and self._has_own_core:
                # Caches go cold within a millisecond, and cold code decodes ten times slower.
                with private.without_function_modes():  # the user's modes must not see this
                    load(decode_message(self._sample)[1][0])
                warm_at = now + _WARM_UP_SECONDS
            else:
                give_way()  # os.sched_yield would keep the GIL
        return True


def seconds_of(timeout: Any) -> float:
    """Zero or less means that the time is up. Capped, since waits overflow on infinity."""
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"a timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout):
        raise ValueError("a timeout must be a number of seconds, not NaN")
    return min(float(timeout), 1e8)
