"""The tensors that `broadcast_into` finds in a tree, and whether the ranks' trees match."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..codec import _as_bits as as_bits, _check_storage as check_storage
from ..errors import BroadcastError
from ..tensors import _repeats as repeats
from . import _call
from ._channel import Channel


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device_type: str
    first_name: str  # of the tensors that it is tied to
    flat: bool


Manifest = dict[str, Entry]


def named_tensors(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(node, torch.nn.Module):
        node = _own_state(node)
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from named_tensors(child, (*path, str(key)))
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


def manifest_of(tree: Any, receiving: bool) -> tuple[dict[str, torch.Tensor], Manifest]:
    found = sorted(named_tensors(tree, ()), key=operator.itemgetter(0))
    manifest: Manifest = {}
    first_names: dict[object, str] = {}
    for name, tensor in found:
        shape, strides = tuple(tensor.shape), tensor.stride()
        if name in manifest:
            raise ValueError(f"two tensors have the name {name}")
        if receiving and repeats(shape, strides) and tensor.numel():
            raise ValueError(f"{name} is expanded, so it cannot be written to")
        try:
            check_storage(tensor)
        except ValueError as error:
            raise ValueError(f"{name} has no memory: {error}") from None
        view = tensor.data_ptr(), shape, strides, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        first_name = first_names.setdefault(view, name)
        manifest[name] = Entry(
            shape, str(tensor.dtype), tensor.device.type, first_name, is_flat(tensor)
        )
    return dict(found), manifest


def is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def check_match(channel: Channel, root: int, manifests: list[Manifest]) -> None:
    def described(entry: Entry | None) -> str:
        return "missing" if entry is None else f"{entry.dtype} {list(entry.shape)}"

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


def tied_by_receivers_alone(root: int, manifests: list[Manifest]) -> set[tuple[str, str]]:
    source = manifests[root]
    return {
        (entry.first_name, name)
        for theirs in manifests
        for name, entry in theirs.items()
        if source[name].first_name != source[entry.first_name].first_name
    }


def check_equal(tensors: dict[str, torch.Tensor], pairs: set[tuple[str, str]]) -> None:
    for pair in sorted(pairs):
        first, second = (as_bits(tensors[name].resolve_conj().resolve_neg()) for name in pair)
        if not torch.equal(first, second.to(first.device)):
            raise ValueError(f"{' and '.join(pair)} differ here, but a receiver has them tied")
