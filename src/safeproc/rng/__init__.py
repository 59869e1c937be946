"""Random streams for devices, ranks and requests."""

from safeproc.rng._defaults import default_generator
from safeproc.rng._philox import seed_and_offset, seed_and_offset_tensors
from safeproc.rng._snapshot import restore, snapshot
from safeproc.rng._streams import generator, seed_all
from safeproc.rng._sync import OutOfSyncError, assert_in_sync
from safeproc.rng._using import using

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
