"""What runs in a Ray worker before Ray gives it devices and threads."""

from __future__ import annotations

import faulthandler
import functools
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..process import install_fork_guard, tie_forks_to_this_process
from ._payloads import send_every_dtype

_FIELD, _OURS = "worker_process_setup_hook", "safeproc.ray.setup_hook"
_USERS_HOOK = "SAFEPROC_RAY_USER_HOOK"


def setup_hook() -> None:
    """Make this worker's forks safe and its crashes legible, then run the user's own hook."""
    prepare_process()
    if name := os.environ.get(_USERS_HOOK):
        pkgutil.resolve_name(name)()


@functools.cache
def prepare_process() -> None:
    faulthandler.enable(2)  # Ray's own setting shows one thread
    install_fork_guard()
    # A fork holds the worker's socket open, and Ray restarts no actor until that closes.
    tie_forks_to_this_process()
    os.register_at_fork(after_in_child=_forget_rays_handler)
    if "ray" in sys.modules:
        send_every_dtype()


def _forget_rays_handler() -> None:
    if getattr(signal.getsignal(signal.SIGTERM), "__module__", "").startswith("ray."):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def runtime_env(existing: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of `existing` with the hook added, for `ray.init` or a job. Its hook still runs."""
    if not isinstance(existing, Mapping | None):
        raise TypeError(f"give a runtime environment, which is a dict, not {existing!r}")
    result = dict(existing or {})
    variables = dict(result.get("env_vars") or {})  # Ray writes into it
    theirs = result.get(_FIELD)
    result[_FIELD] = _OURS
    if isinstance(theirs, str):
        if theirs.strip() not in ("", _OURS):
            variables[_USERS_HOOK] = theirs.strip()
    elif callable(theirs):
        if theirs is not setup_hook:
            result[_FIELD] = _after_ours(theirs)
    elif theirs is not None:
        raise TypeError(f"{_FIELD} must be a function or its dotted name, not {theirs!r}")
    if variables or "env_vars" in result:
        result["env_vars"] = variables
    return result


def _after_ours(theirs: Callable[[], object]) -> Callable[[], None]:
    def both_setup_hooks() -> None:
        setup_hook()
        theirs()

    return both_setup_hooks
