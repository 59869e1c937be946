"""Carries the definitions of `__main__` to a child, which never runs that script again.

Pools and queues pickle functions and classes by name, so the child's `__main__` must hold them.
"""

from __future__ import annotations

import collections
import functools
import io
import pickle
import sys
import types
import warnings
from typing import Any, NoReturn

from .._private_cpython import CachedFunction, multiprocessing_reducers
from ..process import ByValuePickler
from ._attachments import Attachments


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


class _Pickler(ByValuePickler):
    """`named` has the definitions that went ahead, or is None while those are pickled."""

    def __init__(self, file: io.BytesIO, attachments: Attachments, named: set[int] | None) -> None:
        reducers = multiprocessing_reducers()
        self.dispatch_table = collections.ChainMap(dict(reducers), super().dispatch_table)
        super().__init__(file)
        self._attachments, self._named = attachments, named
        # One dict for all of them: what a pool's initializer sets, its tasks must see.
        self.globals_ref[id(_main_globals())] = _MainGlobals()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in (self._named or ()):
            return obj.__qualname__
        reduced = self._attachments.reduce(obj, copies_devices=self._named is None)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _dumps(obj: Any, attachments: Attachments, named: set[int] | None = None) -> bytes:
    with attachments.collecting():
        _Pickler(file := io.BytesIO(), attachments, named).dump(obj)
    attachments.start_new_file()
    return file.getvalue()


def dump_with_main(obj: Any) -> tuple[tuple[bytes, bytes], Attachments]:
    """Pickle `__main__`'s definitions and `obj`."""
    definitions: dict[str, Any] = {
        name: value
        for name, value in list(_main_globals().items())
        if isinstance(value, type | types.FunctionType | CachedFunction)
        if value.__module__ == "__main__" and value.__qualname__ == name
    }
    try:
        carried = _dumps(definitions, attachments := Attachments())
    except Exception:
        for name, value in definitions.items():
            try:
                _dumps(value, Attachments())
            except Exception as error:
                definitions[name] = functools.partial(_left_behind, name, str(error))
        carried = _dumps(definitions, attachments := Attachments())
    return (carried, _dumps(obj, attachments, set(map(id, definitions.values())))), attachments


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
