"""Internal: shared memory that has no name, and so cannot be left behind."""
