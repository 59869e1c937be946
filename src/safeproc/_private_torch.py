"""Every use of a private name of torch or numpy. tests/test_private_names.py checks each.

Importing this loads neither, since the fork guard must look only at what is loaded already.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def _torch() -> Any:
    return sys.modules["torch"]


# Tensors.


@contextlib.contextmanager
def without_subclasses() -> Iterator[None]:
    """Operations see a subclass's plain tensor."""
    with _torch()._C.DisableTorchFunctionSubclass(), _torch()._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), _torch()._C._DisableTorchDispatch():
        yield


def without_function_modes() -> Any:
    return _torch()._C.DisableTorchFunction()


def make_subclass(kind: type, plain: Any, requires_grad: bool) -> Any:
    return _torch().Tensor._make_subclass(kind, plain, requires_grad)


def wrapper_subclass_rebuilder() -> Any:
    return _torch()._utils._rebuild_wrapper_subclass


def get_object_state(tensor: Any) -> Any:
    return _torch()._utils._get_obj_state(tensor)


def set_object_state(tensor: Any, state: Any) -> None:
    _torch()._utils._set_obj_state(tensor, state)


def sparse_parts(tensor: Any) -> list[Any]:
    """The indices and values as they are, also where they are not coalesced."""
    return [tensor._indices(), tensor._values()]


def untyped(storage: Any) -> Any:
    """Without the warning that the public method gives."""
    return storage._untyped_storage


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it is all zeros, and has no memory."""
    return bool(tensor._is_zerotensor())


def negative_view(tensor: Any) -> Any:
    return _torch()._neg_view(tensor)


def is_mapped_file(shared_storage: Any) -> bool:
    """torch calls these shared too, but has kept no descriptor of them."""
    try:
        return bool(shared_storage._get_shared_fd() < 0)
    except RuntimeError:  # it is named, by the sharing strategy "file_system"
        return False


def assert_on_device(condition: Any, message: str) -> None:
    _torch()._assert_async(condition, message)


def copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    _torch()._foreach_copy_(targets, sources)


def mask_and_fill_value(masked_array: Any) -> tuple[Any, Any]:
    return masked_array._mask, masked_array._fill_value


# Generators and devices.


def backward_task() -> int:
    """-1 outside a backward pass."""
    return sys.modules["torch"]._C._current_graph_task_id()  # type: ignore[no-any-return]


def generator_identity(generator: Any) -> int:
    """Equal for two wrappers of one generator."""
    return int(getattr(generator, "_cdata", id(generator)))


def default_mps_generator() -> Any:
    return _torch().mps._get_default_mps_generator()


def global_numpy_state() -> Any:
    return sys.modules["numpy"].random.mtrand._rand


def is_in_bad_fork(device_module: Any) -> bool:
    return bool(getattr(device_module, "_is_in_bad_fork", bool)())


def queued_seeding(device_module: Any) -> Any:
    """The function that will seed all devices when their backend starts."""
    tracker = getattr(device_module, "_lazy_seed_tracker", None)
    return (getattr(tracker, "manual_seed_all_cb", None) or [None])[0]


def queue_seeding(device_module: Any, seed: Callable[[], None]) -> None:
    if hasattr(device_module, "_lazy_call"):
        device_module._lazy_call(seed, seed_all=True)


# Process groups.


def registry() -> Any:
    return _torch().distributed.distributed_c10d._world


def default_group() -> Any:
    """`dist.group.WORLD`, without its two calls."""
    return sys.modules["torch.distributed.distributed_c10d"]._world._default_pg


def store_of(group: Any) -> Any:
    """None if it has none. In torch 2.8 only the registry knows a group's store."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return registry().pg_map.get(group, (None, None))[1]


def backends_of(group: Any) -> dict[str, Any]:
    """By device type. A bare backend that is used as a group has none."""
    return {each.type: group._get_backend(each) for each in getattr(group, "_device_types", ())}


def backend_timeout(backend: Any, default: Any) -> Any:
    return getattr(getattr(backend, "options", None), "_timeout", default)


def set_backend_timeout(backend: Any, timeout: Any) -> None:
    backend._set_default_timeout(timeout)


def new_gloo(store: Any, rank: int, size: int, address: str | None, timeout: Any) -> Any:
    """Without an address, gloo takes GLOO_SOCKET_IFNAME or the host's name."""
    gloo = _torch().distributed.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, timeout)
    return gloo(store, rank, size, _gloo_options(address, timeout))


def _gloo_options(address: str, timeout: Any, **settings: Any) -> Any:
    gloo = _torch().distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    for name, value in settings.items():  # torch 2.14 passes `enable_reconfigure`
        setattr(options, name, value)
    return options


@contextlib.contextmanager
def gloo_made_at(address: str) -> Iterator[None]:
    """torch's own groups take no options for gloo, so they get another class for a moment."""
    c10d: Any = _torch().distributed.distributed_c10d
    usual = c10d.ProcessGroupGloo

    class StandIn(type):
        def __call__(cls, store: Any, rank: int, size: int, timeout: Any, **more: Any) -> Any:
            return usual(store, rank, size, _gloo_options(address, timeout, **more))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, usual)

    c10d.ProcessGroupGloo = StandIn("ProcessGroupGloo", (), {})
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = usual


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def register_backends(group: Any, by_device: dict[str, tuple[Any, Any]]) -> None:
    """Each value is a backend's type and the backend. The CPU's becomes the default."""
    group._set_default_backend(by_device["cpu"][0])
    for device, backend in by_device.items():
        group._register_backend(_torch().device(device), *backend)
