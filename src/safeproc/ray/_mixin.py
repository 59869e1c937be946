"""The mixin that bootstraps an actor."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from ._private_ray import CALL_METHOD, is_actor_class
from ._resources import bootstrap_actor

_thread = threading.local()
_bootstrap_once = functools.cache(bootstrap_actor)


class SafeActorMixin:
    """An actor with this base has its threads, device and random streams before its `__init__`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only in the subclass that ray.remote makes. By then decorators have done their work, and
        # the user's class stays as it was written.
        if not is_actor_class(cls):
            return
        for name in dir(cls):
            method = inspect.getattr_static(cls, name)
            special = name.startswith("__") and name not in ("__call__", CALL_METHOD)
            if name == "__init__" or (inspect.isfunction(method) and not special):
                setattr(cls, name, _entering(method))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For a class that another actor builds, as Ray Serve's replicas do."""
        ray = sys.modules.get("ray")
        if (
            ray
            and ray.is_initialized()
            and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
        ):
            _enter()
        new = super().__new__
        return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)


def _entering(method: Callable[..., Any]) -> Callable[..., Any]:
    """Ray looks at what kind of function a method is, so each kind has its wrapper."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        _enter()
        return method(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from plain(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await plain(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        async with contextlib.aclosing(plain(*args, **kwargs)) as items:
            async for item in items:
                yield item

    if method is object.__init__:
        return lambda self: _enter()
    wrappers: dict[Any, Callable[..., Any]] = {
        inspect.isgeneratorfunction: generator,
        inspect.iscoroutinefunction: coroutine,
        inspect.isasyncgenfunction: async_generator,
    }
    return functools.wraps(method)(next((w for fits, w in wrappers.items() if fits(method)), plain))


def _enter() -> None:
    """The current GPU belongs to a thread, and a threaded actor has many."""
    if not hasattr(_thread, "entered"):
        from ..tensors import _select_device as select_device

        select_device(_bootstrap_once().device)
        _thread.entered = True
