"""The mixin that bootstraps an actor."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from ._resources import bootstrap_actor

_thread = threading.local()
_bootstrap_once = functools.cache(bootstrap_actor)


class SafeActorMixin:
    """An actor with this base has its threads, device and random streams before its `__init__`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only in the subclass that ray.remote makes. By then decorators have done their work, and
        # the user's class stays as it was written.
        if "__ray_actor_class__" not in vars(cls):
            return
        for name in dir(cls):
            method = inspect.getattr_static(cls, name)
            special = name.startswith("__") and name not in ("__call__", "__ray_call__")
            if name == "__init__" or (_runs_in_any_thread(method) and not special):
                setattr(cls, name, _entering(method))


def _runs_in_any_thread(method: Any) -> bool:
    """Async methods share the thread of `__init__`."""
    is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
    return inspect.isfunction(method) and not is_async


def _entering(method: Callable[..., Any]) -> Callable[..., Any]:
    def plain(*args: Any, **kwargs: Any) -> Any:
        _enter()
        return method(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from plain(*args, **kwargs))

    if method is object.__init__:
        return lambda self: _enter()
    return functools.wraps(method)(generator if inspect.isgeneratorfunction(method) else plain)


def _enter() -> None:
    """The current GPU belongs to a thread, and a threaded actor has many."""
    if not hasattr(_thread, "entered"):
        from .. import worker

        worker._select(_bootstrap_once().device)
        _thread.entered = True
