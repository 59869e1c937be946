"""The fork guard: hooks that run around every fork while a guard is open."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from . import _openmp
from ._hazards import tokenizers_would_hang
from ._seeding import child_entropy, seed_globals

_open_guards: set[object] = set()
_INSTALLED = object()
_hooks: dict[str, object] = {}
_pinned = False


class _Fork(threading.local):
    """One fork in progress. Pools and their sizes belong to a thread, so forks need no lock."""

    entropy: bytes | None = None
    pools: tuple[tuple[Any, int, bool], ...] = ()


_fork = _Fork()


@contextlib.contextmanager
def fork_guard() -> Iterator[None]:
    """Make every fork of this process safe for torch while the block runs.

    Parent and child keep their thread counts, and the child gets random streams of its own.
    """
    guard = object()
    _open(guard)
    try:
        yield
    finally:
        _open_guards.discard(guard)


def install_fork_guard() -> None:
    """Guard every later fork of this process and of its forks. A second call does nothing."""
    _open(_INSTALLED)


def is_pinned() -> bool:
    """Whether this process would hang with more than one OpenMP thread."""
    return _pinned


def _open(guard: object) -> None:
    _openmp.import_threadpoolctl()  # now, since at a fork there may be no descriptor to spare
    # Hooks cannot be taken away again, so they are added once and do nothing without a guard.
    if hasattr(os, "fork") and _hooks.setdefault("added by", claim := object()) is claim:
        os.register_at_fork(before=_before, after_in_parent=_restore, after_in_child=_in_child)
    _open_guards.add(guard)


def _before() -> None:
    if not _open_guards:
        return
    _fork.entropy = child_entropy()
    for runtime in _openmp.openmp_runtimes():
        threads = runtime.num_threads
        runtime.set_num_threads(1)  # or a later hook could build the pool again
        _fork.pools += ((runtime, threads, _openmp.release(runtime)),)


def _restore() -> None:
    for runtime, threads, _ in _fork.pools:
        runtime.set_num_threads(threads)
    _fork.entropy, _fork.pools = None, ()


def _in_child() -> None:
    global _pinned
    entropy = _fork.entropy
    if entropy is None:
        return
    stuck = [runtime for runtime, _, released in _fork.pools if not released]
    _restore()
    seed_globals(entropy)
    if tokenizers_would_hang():
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if stuck:
        _pinned = True
        for runtime in stuck:
            runtime.set_num_threads(1)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        warnings.warn(
            f"the OpenMP pool of {stuck[0].filepath} could not be released before the fork, so "
            "this process keeps to one thread; the 'template' start method has no such limit",
            RuntimeWarning,
            stacklevel=1,
        )
