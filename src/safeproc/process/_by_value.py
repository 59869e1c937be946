"""Pickles functions and classes that the receiver cannot import.

Stored frames name this module, its functions and their arguments: never move or change them.
"""

from __future__ import annotations

import functools
import importlib
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from .._private_cpython import CachedFunction
from ._portable import reduce_portably


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _code(python: str, marshalled: bytes) -> Any:
    """Another version's bytecode would load, and then compute nonsense or crash."""
    if python != sys.implementation.cache_tag:
        raise pickle.UnpicklingError(
            f"a function or class was sent as code for {python}, and this process runs "
            f"{sys.implementation.cache_tag}; define it in a module that both sides can import"
        )
    return marshal.loads(marshalled)


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle blanks the file's name, which remote tracebacks and stacks need.
            return _code, (sys.implementation.cache_tag, marshal.dumps(obj))
        if type(obj) is CachedFunction and obj.__module__ == "__main__":
            # It would go by a name that the receiver lacks.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        is_subclass = type(obj) is not types.ModuleType and isinstance(obj, types.ModuleType)
        if is_subclass and id(sys.modules.get(obj.__name__)) == id(obj):
            # cloudpickle knows no subclass of modules, such as that of torch.backends.
            return importlib.import_module, (obj.__name__,)
        if (reduced := reduce_portably(obj)) is not NotImplemented:
            return reduced
        return super().reducer_override(obj)
