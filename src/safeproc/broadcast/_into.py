"""Weight updates in place."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch

from ..codec._memory import Frames, as_bits, flat_bytes, host_view
from ..errors import BroadcastError
from ..shm._layout import copy
from . import _call
from ._channel import Channel, channel_of, gather_plain
from ._device import transfer
from ._gloo import BUNDLE_BELOW, GlooWire
from ._wire import EVERYONE, Wire

Tree = TypeVar("Tree")


def broadcast_into(
    tree: Tree,
    src: int = 0,
    group: Any = None,
    *,
    group_src: int | None = None,
    timeout: float | None = None,
    transport: str = "auto",
    bucket_bytes: int = 16 << 20,
) -> Tree:
    """Overwrite the tensors of `tree` with the source's, and return `tree`.

    It is a module, a tensor, or mappings and lists of them. Nothing is written unless names,
    shapes and dtypes match on all ranks. What needs a buffer on its way moves in pieces of the
    source's `bucket_bytes`.
    """
    channel = channel_of(group)
    root = _call.root_of(channel, src, group_src, "src")
    if operator.index(bucket_bytes) < 1:
        raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
    if channel.size == 1:
        dict(_tensors(tree, ()))  # what would fail among several ranks fails here too
    _call.run(channel, transport, timeout, _update, _call.INTO + 16 * root, (tree, bucket_bytes))
    return tree


def _tensors(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.nn.Module):
        node = _own_state(node)
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _tensors(child, (*path, str(key)))
        return
    name = ".".join(path) or "the tree"
    if not isinstance(node, torch.Tensor):
        raise TypeError(f"{name} is a {type(node).__name__}; only tensors can be updated in place")
    wrapper = type(node).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if (
        wrapper
        or node.is_meta
        or node.is_quantized
        or node.is_nested
        or node.layout != torch.strided
    ):
        raise TypeError(f"{name} is not a dense tensor with memory of its own")
    yield name, node.detach()


def _own_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its state dict, unless a write to that would not reach the module."""
    state = module.state_dict(keep_vars=True)
    own = [*module.parameters(), *module.buffers()]
    known = set(map(id, own))
    made = {k: t for k, t in state.items() if isinstance(t, torch.Tensor) and id(t) not in known}
    memory = {t.untyped_storage().data_ptr() for t in own} if made else ()
    for name, tensor in made.items():
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in memory:
            raise TypeError(
                f"{name} is not in the module's own memory, since a hook or extra state made it; "
                "pass dict(module.named_parameters()) instead"
            )
    return state


def _manifest(tree: Any, receiving: bool) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    found = sorted(_tensors(tree, ()), key=operator.itemgetter(0))
    manifest: dict[str, Any] = {}
    first_names: dict[object, str] = {}
    for name, tensor in found:
        shape, strides = tuple(tensor.shape), tensor.stride()
        if name in manifest:
            raise ValueError(f"two tensors have the name {name}")
        expanded = any(n > 1 and not step for n, step in zip(shape, strides, strict=True))
        if receiving and expanded and tensor.numel():
            raise ValueError(f"{name} is expanded, so it cannot be written to")
        view = tensor.data_ptr(), shape, strides, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        first_name = first_names.setdefault(view, name)
        manifest[name] = shape, str(tensor.dtype), tensor.device.type, first_name, _is_flat(tensor)
    return dict(found), manifest


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _check(channel: Channel, root: int, manifests: list[dict[str, Any]]) -> None:
    def described(entry: Any) -> str:
        return "missing" if entry is None else f"{entry[1]} {list(entry[0])}"

    source = manifests[root]
    for rank, theirs in zip(channel.names, manifests, strict=True):
        differences = [
            f"{name} is {described(theirs.get(name))}, but {described(source.get(name))} there"
            for name in (source | theirs if theirs != source else ())
            if described(theirs.get(name)) != described(source.get(name))
        ]
        if differences:
            more = f" (and {len(differences) - 5} more)" * (len(differences) > 5)
            text = f"rank {rank} does not match the source: {'; '.join(differences[:5])}{more}"
            raise _call.InStepError(BroadcastError(text, rank))


def _update(channel: Channel, wire: Wire, tag: int, deadline: float | None, given: Any) -> None:
    root = tag >> 4
    receiving = root != channel.rank
    try:
        tensors, manifest = _manifest(given[0], receiving)
    except Exception as error:
        raise _call.refuse(channel, wire, tag, deadline, error) from error
    offers = gather_plain(wire, tag, channel.rank, (manifest, given[1]), deadline)
    if offers is None:
        raise _call.explain(channel, wire, tag, deadline)
    manifests, limit = [offer[0] for offer in offers], offers[root][1]
    _check(channel, root, manifests)

    direct: list[torch.Tensor] = []
    buffered: list[torch.Tensor] = []
    unbuffered: list[torch.Tensor] = []  # gloo moves these in place, and buckets only stall it
    for name, tensor in tensors.items():
        entries = [each[name] for each in manifests]
        if not tensor.numel() or all(name != entry[3] == entries[0][3] for entry in entries):
            continue  # empty, or tied to an earlier one on every rank
        if all(entry[2] == channel.device_type for entry in entries):
            direct.append(tensor)
        elif (
            isinstance(wire, GlooWire)
            and tensor.nbytes >= BUNDLE_BELOW
            and all(entry[2] == "cpu" and entry[4] for entry in entries)
        ):
            unbuffered.append(tensor)
        else:
            buffered.append(tensor)

    if direct:
        # A transfer cannot be called off, so find out first if a rank gave up while it waited.
        _call.exchange(channel, wire, tag, deadline, None)
        for bucket in _buckets(direct, channel.device(), limit, receiving):
            transfer(channel.members.group(), bucket, root, EVERYONE)
    host = torch.device("cpu")
    for bucket in itertools.chain(
        _buckets(unbuffered, host, 1 << 62, receiving), _buckets(buffered, host, limit, receiving)
    ):
        # A wire may hand the first frame over read-only.
        views = Frames([memoryview(b""), *map(host_view, bucket)])
        views.owners = bucket
        if not receiving:
            _call.exchange(channel, wire, tag, deadline, views)
            continue
        frames = _call.exchange(channel, wire, tag, deadline, None, into=views)[root]
        for index in range(1, len(views)):
            if frames[index] is not views[index]:
                copy(views[index], frames[index])
        del frames  # so that the source can use the segment again
    if receiving:
        torch.autograd.graph.increment_version(
            [t for t in tensors.values() if not t.is_inference()]
        )


def _buckets(
    tensors: list[torch.Tensor], device: torch.device, limit: int, receiving: bool
) -> Iterator[list[torch.Tensor]]:
    """Pieces of bytes on `device`. A receiver fills each bucket before it asks for the next."""
    bucket: list[torch.Tensor] = []
    staged: list[tuple[torch.Tensor, torch.Tensor]] = []
    room = limit
    device = torch.empty(0, device=device).device  # with its index
    for tensor in tensors:
        in_place = _is_flat(tensor)
        if not receiving:
            flat = flat_bytes(tensor).to(device)
        elif in_place and tensor.device == device:
            flat = flat_bytes(tensor)
        else:
            flat = torch.empty(tensor.nbytes, dtype=torch.uint8, device=device)
            in_place = False
        start = 0
        while start < len(flat):
            bucket.append(flat[start : start + room])
            start += len(bucket[-1])
            room -= len(bucket[-1])
            if not room:
                yield bucket
                _write_back(staged)
                bucket, room = [], limit
        if receiving and not in_place:
            staged.append((tensor, flat))
    if bucket:
        yield bucket
    _write_back(staged)


@torch.inference_mode()  # the only mode that may write to every tensor
def _write_back(staged: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, flat in staged:
        values = flat.view(tensor.dtype).view(tensor.shape)
        if tensor.is_conj() or tensor.is_neg():
            tensor.copy_(values)
        else:
            as_bits(tensor).copy_(as_bits(values))
    staged.clear()
