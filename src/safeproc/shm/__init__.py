"""Internal: the memory that large messages pass through, and the memory that results live in.

Shared memory has no name, so it cannot be left behind. No result is ever a view of it.
"""

from ._arena import Arena, ArenaReader, Lease, Segment
from ._pool import allocate, populate
from ._retention import Demand, empty_pool, trim_later

__all__ = [
    "Arena",
    "ArenaReader",
    "Demand",
    "Lease",
    "Segment",
    "allocate",
    "empty_pool",
    "populate",
    "trim_later",
]
