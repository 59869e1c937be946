"""Random streams for devices, ranks and requests."""

from ._defaults import default_generator
from ._philox import seed_and_offset, seed_and_offset_tensors
from ._snapshot import restore, snapshot
from ._streams import generator, seed_all
from ._sync import OutOfSyncError, assert_in_sync
from ._using import using

__all__ = [
    "OutOfSyncError",
    "assert_in_sync",
    "default_generator",
    "generator",
    "restore",
    "seed_all",
    "seed_and_offset",
    "seed_and_offset_tensors",
    "snapshot",
    "using",
]
