"""`launch`: checks its arguments, and hands the runtime that they name to the engine layer."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from . import engine as _engine, worker
from .broadcast import _seconds_of as seconds_of
from .engine import EngineGroup, LocalRuntime, Plan, Recipe, Runtime, start_engines
from .errors import SafeprocError
from .process import checked_method, checked_seed
from .ray import _ray_runtime as ray_runtime
from .tensors import _Device as Device

_MAX_RANKS = 1 << 16


def launch(
    engine: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    world_size: int = 1,
    seed: int | None = None,
    device: Device | Sequence[Device] | None = None,
    threads: int | None = None,
    start_method: str = "auto",
    start_timeout: float | None = 600,
    max_restarts: int = 0,
    runtime: str = "local",
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    name: str | None = None,
    preload: str | Iterable[str] = (),
    initializer: Callable[[], object] | None = None,
    env: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    process_group: bool | Literal["auto"] = "auto",
    cpus: Sequence[Iterable[int] | str | int] | str | None = None,
    max_concurrency: int = 1,
    max_queued_bytes: int | None = 1 << 30,
    on_failure: Callable[[SafeprocError], object] | None = None,
    on_restart: Callable[[EngineGroup], object] | None = None,
) -> EngineGroup:
    """Build `engine(*args, **kwargs)` in `world_size` new processes, and return their handle.

    Each rank is bootstrapped first, and several ranks share a default process group. `device` is
    one for all ranks or a list of one for each; "cuda" means the GPU of the rank's number.
    docs/engines.md describes every argument.
    """
    if not callable(engine):
        raise TypeError(f"engine must be a class or a function, not {engine!r}")
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple, such as (value,), not {type(args).__name__}")
    world_size = worker._at_least(1, "world_size", world_size)
    if world_size > _MAX_RANKS:
        raise ValueError(f"one launch can have at most {_MAX_RANKS} ranks, not {world_size}")
    devices = list(device) if isinstance(device, list | tuple) else [device] * world_size
    if len(devices) != world_size:
        raise ValueError(f"{len(devices)} devices do not fit a world_size of {world_size}")
    room = sys.maxsize if max_queued_bytes is None else max_queued_bytes
    plan = Plan(
        name=_engine.checked_name(name, engine),
        marks_output=name is not None,
        world_size=world_size,
        seed=None if seed is None else checked_seed(seed),
        devices=devices,
        threads=None if threads is None else worker._at_least(1, "threads", threads),
        cpus=_engine.checked_cpus(cpus, world_size),
        env=_engine.checked_env(env, world_size),
        preload=_engine.checked_preload(preload),
        process_group=_engine.checked_process_group(process_group, world_size),
        max_concurrency=worker._at_least(1, "max_concurrency", max_concurrency),
        start_timeout=math.inf if start_timeout is None else seconds_of(start_timeout),
        max_restarts=worker._at_least(0, "max_restarts", max_restarts),
        max_queued_bytes=worker._at_least(1, "max_queued_bytes", room),
    )
    hooks = {"initializer": initializer, "on_failure": on_failure, "on_restart": on_restart}
    for keyword, function in hooks.items():
        _engine.check_function(keyword, function)
    recipe = Recipe(initializer, engine, tuple(args), dict(kwargs or {}))
    method, where = checked_method(start_method), str(runtime).strip().lower()

    chosen: Runtime
    if where == "ray":
        if method != "auto":
            raise ValueError('Ray starts its own processes, so start_method must be "auto"')
        chosen = ray_runtime(plan, num_cpus, num_gpus)
    elif where == "local":
        if num_cpus is not None or num_gpus is not None:
            raise ValueError('num_cpus and num_gpus need runtime="ray"; use threads and device')
        chosen = LocalRuntime(plan, method, recipe)
    else:
        raise ValueError(f'runtime must be "local" or "ray", not {runtime!r}')
    return start_engines(plan, chosen, recipe, on_failure, on_restart)
