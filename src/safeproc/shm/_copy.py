"""Copies of many bytes. One core cannot use all of the memory's bandwidth."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

_RELEASE_GIL_FROM = 1 << 20
_TWO_THREADS_FROM = 8 << 20


def copy_all(targets: Sequence[memoryview], sources: Sequence[Any]) -> None:
    """After an exception, a thread may go on copying. It keeps both lists alive until it ends."""
    large = []
    for target, source in zip(targets, sources, strict=True):
        if len(target) < _RELEASE_GIL_FROM:
            target[:] = source
        else:
            large.append((np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8)))

    def copy_halves(second: bool, owners: object = None) -> None:
        for target, source in large:
            middle = len(source) // 2 & -64
            half = slice(middle, None) if second else slice(middle)
            target[half] = source[half]

    helper = None
    if sum(len(source) for _, source in large) >= _TWO_THREADS_FROM and _has_two_cores():
        helper = threading.Thread(None, copy_halves, "safeproc-copy", (True, (targets, sources)))
        try:
            helper.start()
        except RuntimeError:
            helper = None
    copy_halves(False)
    if helper is None:
        copy_halves(True)
    else:
        helper.join()


def _has_two_cores() -> bool:
    return len(os.sched_getaffinity(0)) > 1
