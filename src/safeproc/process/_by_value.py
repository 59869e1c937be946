"""Pickles functions and classes that the receiver cannot import."""

from __future__ import annotations

import marshal
import types
from typing import Any

import cloudpickle


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            # cloudpickle blanks the file's name, which remote tracebacks and stacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)
