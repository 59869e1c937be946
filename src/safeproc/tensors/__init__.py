"""Dtype guards: conversions, casts and cache writes that keep every value's meaning."""

from safeproc.tensors._as_tensor import as_tensor
from safeproc.tensors._cache import read_cache, write_cache
from safeproc.tensors._to_numpy import to_numpy
from safeproc.tensors._trees import cast_floating, map_tensors

__all__ = ["as_tensor", "cast_floating", "map_tensors", "read_cache", "to_numpy", "write_cache"]
