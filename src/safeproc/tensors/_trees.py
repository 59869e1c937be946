"""Applies a function, or a cast, to the tensors in nested containers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, MappingView
from typing import Any, TypeVar

import torch

from ._containers import is_container, rebuild
from ._devices import Device, resolve_device
from ._dtypes import Dtype, is_quantised, resolve_dtype
from ._overflow import within_range

Tree = TypeVar("Tree")

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` with `fn(tensor)` for each tensor. Every container keeps its type.

    A tensor that occurs twice is mapped once.
    """
    if not callable(fn):
        raise TypeError(f"map_tensors takes the function first, and got {type(fn).__name__}")
    return _walk(tree, lambda tensor, _: fn(tensor), frozenset())


def cast_floating(
    tree: Tree,
    dtype: Dtype,
    *,
    device: Device | None = None,
    exclude: Iterable[Hashable] | None = (),
) -> Tree:
    """A copy of `tree` with its floating-point tensors in `dtype`, and all tensors on `device`.

    Integers, masks, complex numbers, fp8 and fp4 keep their dtype. So does everything under a key
    or field that `exclude` names, at any depth.
    """
    target = resolve_dtype(dtype)
    if not target.is_floating_point or is_quantised(target):
        raise ValueError(
            f"cannot cast to {target}: give float16, bfloat16, float32 or float64. "
            "write_cache scales and clamps values for fp8 and fp4"
        )
    place = None if device is None else resolve_device(device)

    def cast(tensor: torch.Tensor, excluded: bool) -> torch.Tensor:
        keep = excluded or not tensor.is_floating_point() or is_quantised(tensor.dtype)
        return tensor.to(place) if keep else within_range(tensor, target).to(place, target)

    keys = frozenset([exclude] if isinstance(exclude, str) else exclude or ())
    result: Tree = _walk(tree, cast, keys)
    return result


def _walk(tree: Any, fn: Callable[[torch.Tensor, bool], Any], exclude: frozenset[Any]) -> Any:
    if isinstance(tree, torch.Tensor):  # torch 2.8 cannot compile the rest without a graph break
        return fn(tree, False)
    if isinstance(tree, torch.nn.Module):
        raise TypeError("a module is not a container of data: use module.to(), or its state_dict()")
    if isinstance(tree, Iterator | MappingView):
        raise TypeError(f"a {type(tree).__name__} cannot be rebuilt: pass a list or a dict")
    done: dict[tuple[int, bool], tuple[Any, Any]] = {}  # holds each node, so that no id is reused

    def is_named(key: Any) -> bool:
        dotted = isinstance(key, str) and "." in key  # as in a state dict
        return key in exclude or (dotted and not exclude.isdisjoint(key.split(".")))

    def visit(node: Any, excluded: bool) -> Any:
        if type(node) in _ATOMS:
            return node
        is_tensor = isinstance(node, torch.Tensor)
        if not (is_tensor or is_container(node)):
            return node
        mark = id(node), excluded
        if mark not in done:

            def keep(copy: Any) -> Any:
                return done.setdefault(mark, (node, copy))[1]

            if is_tensor:
                keep(fn(node, excluded))
            else:
                rebuild(node, lambda key, child: visit(child, excluded or is_named(key)), keep)
        return done[mark][1]

    try:
        return visit(tree, False)
    finally:
        done.clear()  # `visit` is in a cycle with itself, and would keep every tensor until a gc
