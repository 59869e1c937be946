"""Checks of `launch`'s arguments. Each gives the clean value, or an error that names the cause."""

from __future__ import annotations

import inspect
import numbers
import os
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

from .. import worker
from ._plan import Environment

_MAX_CPU = 1 << 16


def checked_name(name: Any, engine: Any) -> str:
    if name is None:
        name = getattr(engine, "__name__", type(engine).__name__)
    elif not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    elif not name.strip() or not name.isprintable():
        raise ValueError(f"name must be one line of printable text, not {name!r}")
    return str(name).strip()


def check_function(name: str, function: Any) -> None:
    if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
        raise TypeError(f"{name} must be a plain function, not {function!r}")


def checked_process_group(value: Any, world_size: int) -> bool:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return world_size > 1
    if isinstance(value, str) or value not in (True, False):
        raise ValueError(f'process_group must be "auto", True or False, not {value!r}')
    return bool(value)


def checked_preload(preload: Any) -> tuple[str, ...]:
    names = []
    several = isinstance(preload, Iterable) and not isinstance(preload, str)
    for each in preload if several else () if preload is None else [preload]:
        name = each.__name__ if isinstance(each, types.ModuleType) else each
        if not isinstance(name, str):
            raise TypeError(f"preload takes the names of modules, not {each!r}")
        if not all(part.isidentifier() for part in name.strip().split(".")):
            raise ValueError(f"{name!r} in preload is not the name of a module")
        names.append(name.strip())
    return tuple(names)


def checked_env(env: Any, world_size: int) -> list[Environment]:
    if not isinstance(env, list | tuple):
        return [_checked_variables(env)] * world_size
    if len(env) != world_size:
        raise ValueError(f"{len(env)} dicts in env do not fit a world_size of {world_size}")
    return [*map(_checked_variables, env)]


def _checked_variables(env: Any) -> Environment:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict, or a list with one for each rank, not {env!r}")
    variables: dict[str, str | None] = {}
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} in env cannot be the name of a variable")
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        elif isinstance(value, numbers.Real):
            value = str(int(value) if isinstance(value, bool) else value)
        if not isinstance(value, str | None):
            raise TypeError(f"{name} in env must be text, a number or None, not {value!r}")
        if "\0" in (value or ""):
            raise ValueError(f"{name} in env holds a null character, which a variable cannot")
        variables[name] = value
    return variables


def checked_cpus(cpus: Any, world_size: int) -> list[list[int]] | str | None:
    if cpus is None:
        return None
    if isinstance(cpus, str) and cpus.strip().lower() == "auto":
        return "auto"
    each = list(cpus) if isinstance(cpus, list | tuple) else [cpus]
    if world_size == 1 and all(hasattr(cpu, "__index__") for cpu in each):
        each = [each]
    if len(each) != world_size:
        raise ValueError(
            f'cpus must be "auto", or a list with a set of CPUs for each of the {world_size} '
            f'ranks, such as ["0-3", "4-7"], not {cpus!r}'
        )
    return [*map(_checked_cpu_set, each)]


def _checked_cpu_set(given: Any) -> list[int]:
    cpus: set[int] = set()
    if isinstance(given, str):
        for part in given.split(","):
            if not (span := re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)):
                raise ValueError(f'write a set of CPUs like "0-3,8", not {given!r}')
            if not (numbers := range(int(span[1]), int(span[2] or span[1]) + 1)):
                raise ValueError(f"the range of CPUs {part.strip()} runs backwards")
            cpus.update(numbers)
    else:
        for cpu in given if isinstance(given, Iterable) else [given]:
            cpus.add(worker._at_least(0, "a CPU's number", cpu))
            if len(cpus) > _MAX_CPU:
                raise ValueError(f"a set of CPUs has at most {_MAX_CPU} members")
    if not cpus:
        raise ValueError(f"each rank needs at least one CPU, and {given!r} has none")
    return sorted(cpus)
