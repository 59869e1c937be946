"""Every use of a private name of Ray. tests/test_private_names.py fails when one changes."""

from __future__ import annotations

from typing import Any

from ._extra import import_ray

CALL_METHOD = "__ray_call__"  # which every actor has, and which runs a function in it


def is_actor_class(kind: type) -> bool:
    """Whether this is the subclass that `ray.remote` makes."""
    return "__ray_actor_class__" in vars(kind)


def session() -> object:
    """It changes with `ray.shutdown()`, after which most calls to Ray would start a new cluster."""
    ray = import_ray()
    return ray.is_initialized() and ray._private.worker.global_worker.current_cluster_and_job


def dump_reference(reference: Any) -> bytes:
    """Valid while `reference` is alive. Pickling alone would keep the object for good."""
    ray = import_ray()
    pickled: bytes = ray.cloudpickle.dumps(reference)
    ray._private.worker.global_worker.core_worker.remove_object_ref_reference(reference)
    return pickled


def share_class_tables() -> None:
    """Ray has its own copy of cloudpickle. A class that came by both must still be one class."""
    import cloudpickle.cloudpickle as ours

    for name in ("_DYNAMIC_CLASS_TRACKER_BY_CLASS", "_DYNAMIC_CLASS_TRACKER_BY_ID"):
        table = getattr(import_ray().cloudpickle.cloudpickle, name)
        for key, value in list(getattr(ours, name).items()):
            table.setdefault(key, value)
        setattr(ours, name, table)
