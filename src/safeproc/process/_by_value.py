"""Pickles functions and classes that the receiver cannot import."""

from __future__ import annotations

import functools
import marshal
import types
from typing import Any

import cloudpickle


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Stored frames name this function."""
    return functools.lru_cache(**parameters)(function)


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle blanks the file's name, which remote tracebacks and stacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if type(obj) is functools._lru_cache_wrapper and obj.__module__ == "__main__":
            # It would go by a name that the receiver lacks.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)
