"""A rank's own side of an update: its entries, and the tensors that they describe."""

from __future__ import annotations

import collections
import itertools
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...codec import _check_storage as check_storage, _flat_bytes as flat_bytes
from ...tensors import _repeats as repeats
from ._names import Found, is_list_of_shards, key_of, walk, without_wrappers
from ._offer import Box, Entry
from ._shard import Shard, local_box


class Manifest:
    """`device_type` has its own backend in the group. Without `shards`, all tensors are whole."""

    def __init__(self, device_type: str | None, writing: bool, shards: bool = True) -> None:
        self._device_type, self._writing, self._shards = device_type, writing, shards
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[str, list[torch.Tensor]] = {}  # one for each of an entry's boxes
        self.values: dict[str, Any] = {}  # as they were given
        self.buffers: dict[str, object] = {}  # a sample of each non-persistent one
        self._ties: dict[object, str] = {}
        self._boxes: dict[Any, Box] = {}
        # No DTensor can exist before its module is loaded, which takes a second.
        self._dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())

    def add_all(self, found: Iterable[Found]) -> Manifest:
        named = []
        for each in found:
            if each.is_persistent:
                named.append((key_of(each.name), each))
            else:
                self.buffers[key_of(each.name)] = _sample(each.value)
        counts = collections.Counter(key for key, _ in named)
        with torch.no_grad():
            for key, each in named:
                self.add(key if counts[key] == 1 else each.name, each)
        return self

    def add(self, key: str, found: Found) -> None:
        name, value, _ = found
        if key in self.entries:
            raise ValueError(f"two tensors have the name {name}")
        shape, parts = self._parts(name, value)
        for tensor, _ in parts:
            self._check(name, tensor)
        first = parts[0][0]
        if not first.numel() or len(parts) > 1:
            parts = [part for part in parts if 0 not in part[1].size]
        places = [(t.data_ptr(), t.stride(), t.is_conj(), t.is_neg(), box) for t, box in parts]
        tie = self._ties.setdefault((shape, first.dtype, *places), key) if parts else key
        on_device = self._device_type is not None and first.device.type == self._device_type
        boxes = tuple([box for _, box in parts])
        self.entries[key] = Entry(
            name, shape, str(first.dtype), first.itemsize, boxes, on_device, tie
        )
        self.tensors[key], self.values[key] = [tensor for tensor, _ in parts], value

    def detach_from_source(self, key: str) -> None:
        """Copy the tensors, since a generator may use their memory again for its next item."""
        self.tensors[key], self.values[key] = [t.detach().clone() for t in self.tensors[key]], None
        self._ties.clear()

    def _parts(self, name: str, value: Any) -> tuple[tuple[int, ...], list[tuple[Any, Box]]]:
        if isinstance(value, torch.Tensor):
            shape = tuple(value.shape)
            if self._shards and isinstance(value, self._dtensor):
                return shape, [local_box(name, value, self._boxes)]
            return shape, [(value, Box.whole(shape))]
        if not self._shards:
            raise TypeError(f"{name} is a Shard, which needs send_weights and receive_weights")
        if isinstance(value, Shard):
            box = Box(tuple(value.offset), tuple(value.tensor.shape))
            return tuple(value.shape), [(value.tensor, box)]
        if not is_list_of_shards(shards := value):
            raise TypeError(f"{name} is a {type(value).__name__}, and neither a tensor nor a Shard")
        parts = [self._parts(name, each)[1][0] for each in shards]
        if len({(each.shape, each.tensor.dtype, each.tensor.device) for each in shards}) > 1:
            raise ValueError(f"the Shards of {name} differ in their whole shape, dtype or device")
        if any(a.overlaps(b) for (_, a), (_, b) in itertools.combinations(parts, 2)):
            raise ValueError(f"the Shards of {name} overlap")
        return tuple(shards[0].shape), parts

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        if (
            type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            or tensor.is_meta
            or tensor.is_quantized
            or tensor.is_nested
            or tensor.layout != torch.strided
        ):
            hint = "; send_weights takes DTensors" * isinstance(tensor, self._dtensor)
            raise TypeError(f"{name} is not a dense tensor with memory of its own{hint}")
        if self._writing and not tensor.is_contiguous() and repeats(tensor.shape, tensor.stride()):
            raise ValueError(f"{name} is expanded, so it cannot be written to")
        try:
            check_storage(tensor)
        except ValueError as error:
            raise ValueError(f"{name} has no memory: {error}") from None


def batches(
    source: Any, device_type: str | None, bucket_bytes: int
) -> Iterator[tuple[Manifest, bool]]:
    """A source's tensors, and whether they are its last. Only a lazy iterable has several."""
    if isinstance(source, torch.Tensor | str | bytes) or not isinstance(
        source, torch.nn.Module | Iterable
    ):
        kind = type(source).__name__
        raise TypeError(f"the source must be a module, a mapping or pairs, not a {kind}")
    if isinstance(source, torch.nn.Module):
        found: Iterable[Found] = walk(source, writing=False)
    else:
        found = walk(source, False) if isinstance(source, Mapping) else map(_pair, source)
        found = _unwrapped(found)
    # That generator only hands out what exists, so its tensors can all be checked first.
    is_listing = getattr(source, "__qualname__", "") == "Module.named_parameters"
    if is_listing or isinstance(source, torch.nn.Module | Collection):
        yield Manifest(device_type, writing=False).add_all(found), True
        return
    seen, size = set(), 0
    manifest = Manifest(device_type, writing=False)
    for each in found:
        if (key := key_of(each.name)) in seen:
            raise ValueError(f"two tensors have the name {each.name}")
        seen.add(key)
        with torch.no_grad():
            manifest.add(key, each)
        # Whole sizes count, so that ranks with unequal shards end their batches together.
        size += Box.whole(manifest.entries[key].shape).elements * manifest.entries[key].itemsize
        if size < bucket_bytes:
            manifest.detach_from_source(key)
        else:
            yield manifest, False
            manifest, size = Manifest(device_type, writing=False), 0
    yield manifest, True


def _unwrapped(found: Iterable[Found]) -> Iterator[Found]:
    """DDP's prefix is on the first name, and then on all of them."""
    prefix = None
    for each in found:
        name = without_wrappers(each.name)
        prefix = "module." * name.startswith("module.") if prefix is None else prefix
        yield Found(name.removeprefix(prefix), each.value, each.is_persistent)


def _sample(buffer: torch.Tensor) -> object:
    """Enough to tell what `to_empty` leaves from real values, at a cost that no size changes."""
    if buffer.is_meta or buffer.layout != torch.strided or type(buffer) is not torch.Tensor:
        return None
    if not buffer.untyped_storage().nbytes():
        return tuple(buffer.shape)
    # Up to two rows of each dimension, and many elements of the last.
    steps = [slice(None, None, max(n - 1, 1)) for n in buffer.shape[:-1]]
    steps += [slice(None, None, n // 64 + 1) for n in buffer.shape[-1:]]
    return tuple(buffer.shape), zlib.crc32(flat_bytes(buffer[tuple(steps)]).cpu().numpy().data)


def _pair(item: Any) -> Found:
    if not (isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)):
        raise TypeError(f"the source must give pairs of name and tensor, not {type(item).__name__}")
    return Found(*item)
