"""Carries the definitions of `__main__` to a child, which never runs that script again.

Pools and queues pickle functions and classes by name, so the child's `__main__` must hold them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from .._private_cpython import CachedFunction, multiprocessing_reducers
from ._by_value import ByValuePickler


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


class _Pickler(ByValuePickler):
    def __init__(self, file: io.BytesIO, reducers: Mapping[type, Any], named: set[int]) -> None:
        self.dispatch_table = collections.ChainMap(dict(reducers), super().dispatch_table)
        super().__init__(file)
        self._named = named
        # One dict for all of them: what a pool's initializer sets, its tasks must see.
        self.globals_ref[id(_main_globals())] = _MainGlobals()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._named:
            return obj.__qualname__
        return super().reducer_override(obj)


def _dumps(obj: Any, reducers: Mapping[type, Any], named: set[int]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, reducers, named).dump(obj)
    return file.getvalue()


def dump_with_main(obj: Any, passed_fds: list[int]) -> tuple[bytes, bytes]:
    """Pickle `__main__`'s definitions and `obj`. Their reducers add to `passed_fds`."""
    reducers = multiprocessing_reducers()
    # torch's would move a global tensor into shared memory; a fork gives the child its own.
    copying = {kind: f for kind, f in reducers.items() if not kind.__module__.startswith("torch")}
    definitions: dict[str, Any] = {
        name: value
        for name, value in list(_main_globals().items())
        if isinstance(value, type | types.FunctionType | CachedFunction)
        if value.__module__ == "__main__" and value.__qualname__ == name
    }
    carried = None
    with contextlib.suppress(Exception):
        carried = _dumps(definitions, copying, set())
    if carried is None:
        for name, value in definitions.items():
            try:
                _dumps(value, copying, set())
            except Exception as error:
                definitions[name] = functools.partial(_left_behind, name, str(error))
        passed_fds.clear()
        carried = _dumps(definitions, copying, set())
    return carried, _dumps(obj, reducers, set(map(id, definitions.values())))


def load_with_main(carried: bytes, pickled: bytes) -> Any:
    try:
        _main_globals().update(pickle.loads(carried))
    except Exception as error:  # this child may need none of them
        warnings.warn(f"the script's definitions could not be loaded: {error!r}", stacklevel=1)
    return pickle.loads(pickled)


def _left_behind(name: str, reason: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise pickle.PicklingError(
        f"{name} uses a global that cannot be sent to this process: {reason}"
    )
