"""Cleaning up after an object without running Python code.

Python runs a signal's handler inside whatever Python code comes next, and drops what a finalizer
raises. So `weakref.finalize` can swallow a Ctrl-C, and must not serve what each message makes.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Iterator

_waiting: dict[object, object] = {}


def when_gone(owner: object, action: Iterator[object], keep: object = None) -> Callable[[], object]:
    """Exhaust `action` when `owner` is gone. Returns a function that cancels this.

    `action` must be made of built-ins, as `map(os.close, [fd])` is. `keep` lives until it has run.
    """
    key = object()
    steps = zip(map(_waiting.pop, [key]), map(list, [action]), strict=False)
    # The callback is given the dead reference, which `next` takes for its default.
    _waiting[key] = weakref.ref(owner, functools.partial(next, steps)), keep
    return functools.partial(_waiting.pop, key, None)


class Descriptor:
    """Closes with its last reference, so that no thread can use its number after a close."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._keep_open = when_gone(self, map(os.close, [fd]))

    def detach(self) -> int:
        self._keep_open()
        return self.fd
