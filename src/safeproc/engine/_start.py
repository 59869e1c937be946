"""Starts an engine on the runtime that it is given, and waits until every rank is ready."""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ..codec import _dump_for_start as dump_for_start
from ._call import Call
from ._client import Client
from ._driver import Driver
from ._handles import EngineGroup, Restoring
from ._interrupts import interrupt_deferred
from ._plan import Plan, Recipe
from ._protocol import ALL_RANKS, BUILD, Body
from ._receivers import ThreadReceiver
from ._runtime import Runtime
from ._supervisor import Supervisor


def start_engines(
    plan: Plan,
    runtime: Runtime,
    recipe: Recipe,
    on_failure: Callable[[Any], object] | None,
    on_restart: Callable[[EngineGroup], object] | None,
) -> EngineGroup:
    """Takes over `runtime`."""
    ranks, driver = range(plan.world_size), None
    built = ThreadReceiver(Call(BUILD, plan.name, ranks, ALL_RANKS, False), single=True)
    try:
        stored = _store(recipe, plan, runtime) if runtime.needs_recipe else (b"", None)
        supervisor = Supervisor(plan, stored, built, on_restart is not None, time.monotonic())
        del stored
        with interrupt_deferred():
            driver = Driver(plan, runtime, runtime.start(), supervisor, on_failure)
        client = Client(driver)
        if on_restart is not None:
            driver.on_restart = functools.partial(_restore, weakref.ref(client), on_restart)
        client.batched = frozenset(built.get())
        driver.post(setattr, supervisor.calls, "has_batches", bool(client.batched))
        return EngineGroup(client, ranks, False)
    except BaseException:
        if driver is None:
            runtime.close()
        else:
            driver.close(0)
        raise


def _store(recipe: Recipe, plan: Plan, runtime: Runtime) -> tuple[Body, object]:
    try:
        frames = dump_for_start(tuple(recipe), runtime.reduce_for_start)
    except Exception as error:
        raise TypeError(
            f"{plan.name}, its arguments and its initializer must be picklable, except for a fork "
            f"that is never restarted (safeproc.fork_hazards() says what rules a fork out): "
            f"{error!r}"
        ) from error
    return runtime.store(frames)


def _restore(
    alive: Callable[[], Client | None], on_restart: Callable[[EngineGroup], object], generation: int
) -> None:
    if (client := alive()) is None:
        return
    restoring, ranks = Restoring(generation), range(client.plan.world_size)
    # A hook that uses the launch's own handle would otherwise wait for itself.
    client.restoring[threading.get_ident()] = generation
    try:
        on_restart(EngineGroup(client, ranks, False, _restoring=restoring))
    finally:
        restoring.generation = 0
        del client.restoring[threading.get_ident()]
