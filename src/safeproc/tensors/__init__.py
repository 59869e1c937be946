"""Dtype guards: conversions, casts and cache writes that keep every value's meaning."""

from ._as_tensor import as_tensor
from ._cache import read_cache, write_cache
from ._to_numpy import to_numpy
from ._trees import cast_floating, map_tensors

__all__ = ["as_tensor", "cast_floating", "map_tensors", "read_cache", "to_numpy", "write_cache"]
