"""Dtype guards: conversions, casts and cache writes that keep every value's meaning."""

from . import _arrays, _devices, _overflow
from ._as_tensor import as_tensor
from ._cache import read_cache, write_cache
from ._to_numpy import to_numpy
from ._trees import cast_floating, map_tensors

__all__ = ["as_tensor", "cast_floating", "map_tensors", "read_cache", "to_numpy", "write_cache"]

# For safeproc's other parts.
_repeats = _arrays.repeats
_Device = _devices.Device
_accelerator_type = _devices.accelerator_type
_is_capturing = _devices.is_capturing
_within_range = _overflow.within_range
_bind_process, _bind_thread = _devices.bind_process, _devices.bind_thread
_select_device = _devices.select_device
_kind_of = _devices.kind_of
_resolve_device = _devices.resolve_device
