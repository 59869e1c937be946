"""Objects to frames and back. The bytes of tensors and arrays travel in frames of their own."""

from . import _format, _memory, _pickling, _reduce
from ._format import decode, encode

__all__ = ["decode", "encode"]

# For safeproc's other parts.
_borrowed_frames = _format.borrowed_frames
_check_options = _format.check_options
_Frames = _memory.Frames
_as_bits = _memory.as_bits
_check_storage = _memory.check_storage
_copy_of = _memory.copy_of
_flat_bytes = _memory.flat_bytes
_owning_view = _memory.owning_view
_region_of = _memory.region_of
_unguarded = _memory.unguarded
_view_of = _memory.view_of
_dump = _pickling.dump
_dump_for_start = _pickling.dump_for_start
_load = _pickling.load
_reduce_to_host = _reduce.reduce_to_host
