"""`launch`: checks its arguments, chooses how to start, and waits until every rank is ready."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import worker
from ..broadcast._call import seconds_of
from ..codec._pickling import dump
from ..process._seeding import checked_seed
from ..process._start import checked_method, choose_method
from ..shm import MAX_READERS
from ..tensors._devices import Device
from ._handles import EngineGroup, group_of
from ._interrupts import interrupt_deferred
from ._ledger import NEVER
from ._local import LocalCrew
from ._protocol import Crew, Plan
from ._supervisor import Supervisor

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
) -> EngineGroup:
    """Build `engine(*args, **kwargs)` in `world_size` new processes, and return their handle.

    Each rank is bootstrapped first, and several ranks share a default process group. `device` is
    one for all ranks or a list of one for each; "cuda" means the GPU of the rank's number.
    `num_cpus` and `num_gpus` are what each rank reserves with `runtime="ray"`.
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
    plan = Plan(
        name=getattr(engine, "__name__", type(engine).__name__),
        world_size=world_size,
        seed=None if seed is None else checked_seed(seed),
        devices=devices,
        threads=None if threads is None else worker._at_least(1, "threads", threads),
        start_timeout=NEVER if start_timeout is None else seconds_of(start_timeout),
        max_restarts=worker._at_least(0, "max_restarts", max_restarts),
    )
    recipe = engine, tuple(args), dict(kwargs or {})
    method, where = checked_method(start_method), str(runtime).strip().lower()

    if where == "ray":
        if method != "auto":
            raise ValueError('Ray starts its own processes, so start_method must be "auto"')
        # By name, since that layer is above this one, and optional.
        crews = importlib.import_module("safeproc.ray._crew").crews(plan, num_cpus, num_gpus)
    elif where == "local":
        if num_cpus is not None or num_gpus is not None:
            raise ValueError('num_cpus and num_gpus need runtime="ray"; use threads and device')
        method, crews = _local_crews(plan, method, recipe)
    else:
        raise ValueError(f'runtime must be "local" or "ray", not {runtime!r}')

    encoded = _encoded(recipe, plan) if method != "fork" or plan.max_restarts else [b""]
    supervisor = None
    try:
        with interrupt_deferred():
            supervisor = Supervisor(plan, encoded, crews)
        supervisor.started.result()
        return group_of(supervisor)
    except BaseException:
        if supervisor is not None:
            supervisor.close(0)
        raise


def _local_crews(plan: Plan, method: str, recipe: Any) -> tuple[str, Callable[[], Crew]]:
    size = plan.world_size
    if size > MAX_READERS:
        raise ValueError(f"one machine can run at most {MAX_READERS} ranks, not {size}")
    plan.devices = [worker._pick_device(d, rank, size) for rank, d in enumerate(plan.devices)]
    plan.threads = worker._threads(plan.threads, size)
    # Restarts come from the template, and are quick only if it is warm.
    method = "template" if method == "auto" and plan.max_restarts else choose_method(method)
    inherited = [recipe] if method == "fork" else []

    def new_crew() -> Crew:
        if inherited:
            return LocalCrew(plan, "fork", inherited.pop())
        return LocalCrew(plan, "spawn" if method == "spawn" else "template")

    return method, new_crew


def _encoded(recipe: Any, plan: Plan) -> Sequence[Any]:
    try:
        frames: Sequence[Any] = dump(recipe, main_by_value=True)
    except Exception as error:
        raise TypeError(
            f"{plan.name} and its arguments must be picklable, except for a fork that is never "
            f"restarted (safeproc.fork_hazards() says what rules a fork out): {error!r}"
        ) from error
    return [bytes(frame) for frame in frames] if plan.max_restarts else frames
