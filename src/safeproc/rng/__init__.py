"""Random streams for devices, ranks and requests."""

from safeproc.rng._defaults import default_generator
from safeproc.rng._streams import generator, seed_all

__all__ = ["default_generator", "generator", "seed_all"]
