"""The tensors in a module or a tree, under names that no wrapper changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ._shard import Shard

# What compile, FSDP and activation checkpointing call the module that they wrap.
_WRAPPER_WORDS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# DDP's word can also be a user's own, so it is left out only where names are compared.
_KEY_WORDS = _WRAPPER_WORDS | {"module"}
_DATA_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Found(NamedTuple):
    name: str
    value: Any
    is_persistent: bool = True  # false for a buffer that is not in the state dict


def key_of(name: str) -> str:
    return (_without(name, _KEY_WORDS) or name) if "mod" in name else name


def without_wrappers(name: str) -> str:
    return _without(name, _WRAPPER_WORDS) if "mod" in name else name


def walk(node: Any, writing: bool, prefix: str = "") -> Iterator[Found]:
    if isinstance(node, torch.nn.Module):
        yield from _walk_module(node, writing, prefix)
    elif isinstance(node, torch.Tensor | Shard) or (prefix and is_list_of_shards(node)):
        yield Found(prefix[:-1] or "the tree", node)
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from walk(child, writing, f"{prefix}{key}.")
    else:
        name, kind = prefix[:-1] or "the tree", type(node).__name__
        raise TypeError(f"{name} is a {kind}; only tensors can be updated in place")


def is_list_of_shards(node: Any) -> bool:
    return isinstance(node, list | tuple) and {*map(type, node)} == {Shard}


def _without(name: str, words: frozenset[str]) -> str:
    return ".".join(word for word in name.split(".") if word not in words)


def _walk_module(module: torch.nn.Module, writing: bool, prefix: str) -> Iterator[Found]:
    state = module.state_dict(keep_vars=True)
    if writing:
        _check_own_memory(module, state)
    wrapped, buffers = [], {}
    for path, each in module.named_modules(remove_duplicate=False):
        path = without_wrappers(path)
        start = f"{path}." if path else ""
        if isinstance(each, _DATA_PARALLEL):
            wrapped.append(start)
        buffers.update(each.named_buffers(path, recurse=False, remove_duplicate=False))

    def plain(name: str) -> str:
        name = without_wrappers(name)
        for start in reversed(wrapped):  # from the inside out, so that the outer paths still hold
            if name.startswith(f"{start}module."):
                name = start + name.removeprefix(f"{start}module.")
        return prefix + name

    for name, value in state.items():
        if writing or isinstance(value, torch.Tensor) or not name.endswith("_extra_state"):
            yield from walk(value, writing, f"{plain(name)}.")
    saved = {*map(id, state.values())}
    names = {*map(plain, state)} if buffers else ()
    for name, buffer in buffers.items():
        if id(buffer) not in saved and plain(name) not in names:
            yield Found(plain(name), buffer, is_persistent=False)


def _check_own_memory(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """A write to what a hook has computed would not reach the module."""

    def address(tensor: Any) -> int:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        return local.untyped_storage().data_ptr() if local.layout == torch.strided else 0

    own = [*module.parameters(), *module.buffers()]
    known = set(map(id, own))
    made = {k: t for k, t in state.items() if isinstance(t, torch.Tensor) and id(t) not in known}
    memory = set(map(address, own)) if made else ()
    for name, tensor in made.items():
        if tensor.numel() and address(tensor) not in memory:
            raise TypeError(
                f"{name} is not in the module's own memory, since a hook or extra state made it; "
                "pass a mapping of the tensors that hold its weights instead"
            )
