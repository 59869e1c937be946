"""Plain data, tensors and arrays without pickle, for senders that are not trusted.

The tree is written in preorder as one letter for each node, and flat lists of values. Nothing in
it nests or states a size that is then allocated: containers grow as their items arrive, and a
tensor must match the frame that came with it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from . import _rebuild
from ._memory import DTYPE_NAMES, DTYPES, Frames, array_bytes, flat_bytes, host_view

MAX_DEPTH = 100
MAX_ITEMS = 1_000_000

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"l": list, "t": tuple, "s": set, "f": frozenset, "z": torch.Size}
_MAPPINGS: dict[str, Any] = {"d": dict, "o": collections.OrderedDict}
_LETTERS = {kind: letter for letter, kind in (_SEQUENCES | _MAPPINGS).items()}
# Numbers, times, fixed-width strings, and ml_dtypes by name. No objects, and no records.
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUmM]\d+(\[\w+\])?|b?(float|u?int|complex)\d\w*")
_decoder = msgspec.msgpack.Decoder(tuple[str, list[bool | int | float | str | None], list[bytes]])


def dump_plain(obj: Any) -> Frames:
    letters: list[str] = []
    scalars: list[Any] = []
    blobs: list[bytes] = []
    frames = Frames([b""])
    frames.owners = owners = list[object]()

    def add(letter: str, *values: Any) -> None:
        letters.append(letter)
        scalars.extend(values)
        if len(letters) > MAX_ITEMS:
            raise ValueError(f"more than {MAX_ITEMS:,} items need allow_pickle=True, or an array")

    def walk(node: Any, depth: int) -> None:
        kind = type(node)
        if kind is int and not -(2**63) <= node < 2**64:
            add("I")
            blobs.append(node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True))
        elif kind in _SCALARS:
            add("v", node)
        elif kind in _LETTERS:
            if depth == MAX_DEPTH:
                raise ValueError(f"a cycle, or nesting past {MAX_DEPTH}, needs allow_pickle=True")
            add(_LETTERS[kind], len(node))
            for item in (
                (x for pair in node.items() for x in pair) if isinstance(node, dict) else node
            ):
                walk(item, depth + 1)
        elif kind in (bytes, bytearray):
            add("b" if kind is bytes else "B")
            blobs.append(node)
        elif kind is complex:
            add("c", node.real, node.imag)
        elif kind is torch.dtype:
            add("y", DTYPE_NAMES[node])
        elif kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(node):
            details = DTYPE_NAMES[node.dtype], node.requires_grad, node.ndim, *node.shape
            add("T" if kind is torch.Tensor else "P", *details)
            owners.append(flat := flat_bytes(node).cpu())
            frames.append(host_view(flat))
        elif (kind is np.ndarray or isinstance(node, np.generic)) and (name := _name(node)):
            add("A" if kind is np.ndarray else "n", name, node.ndim, *node.shape)
            frames.append(array_bytes(node))
        else:
            what = f"this {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
            raise TypeError(f"{what} is not plain data, so it needs allow_pickle=True")

    walk(obj, 0)
    frames[0] = msgspec.msgpack.encode(("".join(letters), scalars, blobs))
    return frames


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special


def _name(array: Any) -> str | None:
    dtype = np.asarray(array).dtype
    name: str = dtype.name if dtype.isbuiltin == 2 else dtype.str  # 2: from an extension
    return name if _NUMPY_DTYPE.fullmatch(name) else None


def load_plain(head: memoryview, buffers: Iterator[memoryview]) -> Any:
    try:
        text, values, blobs = _decoder.decode(head)
        if len(text) > MAX_ITEMS:
            raise ValueError(f"more than {MAX_ITEMS:,} items")
        reader = _Reader(iter(text), iter(values), iter(blobs), buffers)
        result = reader.node(0)
        if any(True for rest in vars(reader).values() for _ in rest):
            raise ValueError("data is left over")
    except StopIteration:
        raise ValueError("the frames are not valid: some are missing, or cut short") from None
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RuntimeError, OverflowError) as e:
        raise ValueError(f"the frames are not valid: {type(e).__name__}: {e!s:.200}") from None
    return result


@dataclasses.dataclass
class _Reader:
    letters: Iterator[str]
    scalars: Iterator[Any]
    blobs: Iterator[bytes]
    buffers: Iterator[memoryview]

    def take(self, kind: type) -> Any:
        value = next(self.scalars)
        if type(value) is not kind or (type(value) is int and value < 0):
            raise ValueError(f"expected a {kind.__name__}")
        return value

    def node(self, depth: int) -> Any:
        letter = next(self.letters)
        if letter == "v":
            return next(self.scalars)
        if letter in _SEQUENCES or letter in _MAPPINGS:
            if depth == MAX_DEPTH:
                raise ValueError(f"nesting past {MAX_DEPTH}")
            count = range(self.take(int))
            if letter in _SEQUENCES:
                return _SEQUENCES[letter]([self.node(depth + 1) for _ in count])
            return _MAPPINGS[letter]([(self.node(depth + 1), self.node(depth + 1)) for _ in count])
        if letter in "TP":
            dtype, requires_grad = DTYPES[self.take(str)], self.take(bool)
            tensor = self.tensor(dtype).requires_grad_(requires_grad)
            return tensor if letter == "T" else torch.nn.Parameter(tensor, requires_grad)
        if letter in "An":
            array = self.array(self.take(str))
            return array if letter == "A" else array.reshape(())[()]
        if letter == "I":
            return int.from_bytes(next(self.blobs), "little", signed=True)
        if letter in "bB":
            return next(self.blobs) if letter == "b" else bytearray(next(self.blobs))
        if letter == "c":
            return complex(self.take(float), self.take(float))
        if letter == "y":
            return DTYPES[self.take(str)]
        raise ValueError(f"unknown node {letter!r}")

    def shape_and_data(self, itemsize: int) -> tuple[tuple[int, ...], memoryview]:
        dimensions = self.take(int)
        if dimensions > 64:
            raise ValueError("more than 64 dimensions")
        shape = tuple([self.take(int) for _ in range(dimensions)])
        data = next(self.buffers)
        if not itemsize or math.prod(shape) * itemsize != len(data):
            raise ValueError(f"{len(data)} bytes do not fit the shape {shape}")
        return shape, data

    def tensor(self, dtype: torch.dtype) -> torch.Tensor:
        name = DTYPE_NAMES[dtype]
        if name.startswith("q"):
            raise ValueError("a quantized dtype")
        shape, data = self.shape_and_data(dtype.itemsize)
        strides = tuple(math.prod(n or 1 for n in shape[dim + 1 :]) for dim in range(len(shape)))
        return _rebuild.tensor(data, name, shape, strides, shape, "cpu", False)

    def array(self, name: str) -> np.ndarray[Any, Any]:
        if not _NUMPY_DTYPE.fullmatch(name):
            raise ValueError(f"the dtype {name!r}")
        dtype = np.dtype(name)
        shape, data = self.shape_and_data(dtype.itemsize)
        if dtype.kind == "U" and data and np.frombuffer(data, name[0] + "u4").max() > 0x10FFFF:
            raise ValueError("text that is not Unicode")
        return _rebuild.array(data, dtype, shape, "C", None)
