"""Copies one container with new children, whatever its class.

No constructor, `__setitem__` or `__copy__` of the user's class runs. Those take other arguments,
refuse writes, drop attributes, or leave the copy sharing the original's inner dict.
"""

from __future__ import annotations

import argparse
import enum
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from copy import copy as shallow_copy
from typing import Any

import msgspec
import numpy as np
import torch

Visit = Callable[[Any, Any], Any]  # (key or field name, child) -> the new child

_NO_KEY = object()
_BUILT_IN = dict, list, tuple, set, frozenset, deque
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_RECORD_MARKS = "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__"


def is_container(node: Any) -> bool:
    if isinstance(node, np.ndarray):
        return bool(node.dtype == object)
    cls: type = type(node)
    return _is_container_class(cls)


def rebuild(node: Any, visit: Visit, keep: Callable[[Any], Any]) -> None:
    """Give the copy to `keep` as soon as it exists, so that a child may point back at it."""
    cls: Any = type(node)
    native = _native_base(cls)
    if isinstance(node, np.ndarray):
        copy, box = keep(node.copy()), np.empty((), object)
        for position, child in np.ndenumerate(node):
            box[()] = visit(_NO_KEY, child)  # boxed, or numpy would convert a tensor
            copy[(*position, ...)] = box
    elif isinstance(node, msgspec.Struct):
        copy = keep(shallow_copy(node))
        for name in node.__struct_fields__:
            msgspec.structs.force_setattr(copy, name, visit(name, getattr(node, name)))
        return
    elif isinstance(node, dict):
        copy = keep(native.__new__(cls))
        base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
        for key, child in base.items(node):
            base.__setitem__(copy, key, visit(key, child))
        if isinstance(node, defaultdict):
            copy.default_factory = node.default_factory
    elif isinstance(node, tuple | frozenset):
        names = getattr(node, "_fields", None) or [_NO_KEY] * len(node)
        children = list(map(visit, names, node))
        if isinstance(node, torch.nn.utils.rnn.PackedSequence):
            children[1] = node.batch_sizes  # its shape, which torch requires on the CPU
        copy = keep(native.__new__(cls, children))
    elif isinstance(node, list | set | deque):
        copy = keep(native.__new__(cls))
        limit = [node.maxlen] if isinstance(node, deque) else []
        native.__init__(copy, [visit(_NO_KEY, child) for child in node], *limit)
    elif isinstance(node, Mapping) and native is not object:  # MappingProxyType and its like
        keep(cls({key: visit(key, child) for key, child in node.items()}))
        return
    else:
        copy = keep(native.__new__(cls))
    _copy_attributes(node, copy, visit)


def _copy_attributes(node: Any, copy: Any, visit: Visit) -> None:
    """A record's fields, and also how a UserDict such as BatchFeature holds its items."""
    cls: type = type(node)
    named = _is_record(cls)  # exclude="data" must not match a UserDict's inner dict
    attributes = vars(node) if cls.__dictoffset__ else None
    if attributes is node:  # the `self.__dict__ = self` idiom
        object.__setattr__(copy, "__dict__", copy)
    elif attributes:
        for name, child in attributes.items():
            # An attribute that mirrors an item has to follow it, also when that one is excluded.
            mirror = isinstance(node, dict) and dict.get(node, name, _NO_KEY) is child
            vars(copy)[name] = visit(name if named or mirror else _NO_KEY, child)
    for slot in _slots(cls):
        try:
            child = slot.__get__(node)
        except AttributeError:  # never set
            continue
        slot.__set__(copy, visit(slot.__name__ if named else _NO_KEY, child))


@functools.lru_cache(maxsize=512)
def _is_container_class(cls: Any) -> bool:
    written_in_python = _native_base(cls) is object
    if issubclass(cls, enum.Enum | torch.nn.Module):
        return False
    if issubclass(cls, (*_BUILT_IN, *_NAMESPACES, Mapping, msgspec.Struct)):
        return True
    return written_in_python and (issubclass(cls, Sequence) or _is_record(cls))


def _is_record(cls: type) -> bool:
    return issubclass(cls, _NAMESPACES) or any(hasattr(cls, mark) for mark in _RECORD_MARKS)


@functools.lru_cache(maxsize=512)
def _native_base(cls: type) -> Any:
    """The nearest base that is written in C. Only its `__new__` can make the instance."""
    for base in cls.__mro__:
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return base
    return object


@functools.lru_cache(maxsize=512)
def _slots(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
