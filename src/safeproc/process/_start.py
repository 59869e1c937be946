"""The three ways to start a child, and the choice among them."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from .._private_cpython import forget_exit_hooks
from ..errors import UnsafeForkError
from ._child import Child, control_pair, flush_output, run_and_exit
from ._environment import Changes
from ._guard import fork_guard
from ._hazards import fork_hazards
from ._helper import Main
from ._keeper import fork_kept
from ._proc import birth_time
from ._sigterm import set_keeper_terminated
from ._system import require_linux
from ._template import Template, plain_template, start_spawned

METHODS = ("auto", "fork", "template", "spawn")


def checked_method(method: str) -> str:
    name = str(method).strip().lower()
    if name not in METHODS:
        raise ValueError(f"the start method must be one of {', '.join(METHODS)}, not {method!r}")
    require_linux("starting processes")
    return name


def choose_method(method: str) -> str:
    """Resolve "auto", and refuse a fork that cannot work."""
    if method not in ("auto", "fork"):
        return method
    hazards = fork_hazards()
    if method == "auto":
        return "fork" if all(h.severity == "guarded" for h in hazards) else "template"
    if fatal := [h for h in hazards if h.severity == "fatal"]:
        raise UnsafeForkError(
            "a fork cannot work here:" + "".join(f"\n  {h}" for h in fatal), fatal
        )
    return method


def start(
    method: str,
    main: Main,
    fds: Sequence[int],
    *,
    module: str,
    env: Changes | None = None,
    template: Template = plain_template,
) -> Child:
    """Run `main(fds)` in a new process that cannot outlive this one.

    Unless the method is "fork", `main` is pickled, and `module` is imported first, under `env`.
    """
    if method == "fork":
        return _start_forked(main, fds)
    return (start_spawned if method == "spawn" else template.start)(main, fds, module, env or {})


def _start_forked(main: Main, fds: Sequence[int]) -> Child:
    owner, owner_birth = os.getpid(), birth_time(os.getpid())
    ours, theirs = control_pair()
    guard = fork_guard()

    def become_child() -> int | None:
        forget_exit_hooks()
        ours.close()
        guard.__exit__(None, None, None)
        signal.set_wakeup_fd(-1)  # or our signals would wake the owner's event loop
        set_keeper_terminated(fork_kept(theirs.detach(), owner, owner_birth))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return main(list(fds))

    flush_output()  # or the child would print it again
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with theirs, guard:
            keeper = os.fork()
            if keeper == 0:
                run_and_exit(become_child)
        return Child(ours, keeper)
    except BaseException:
        ours.close()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
