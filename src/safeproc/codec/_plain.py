"""Plain data, tensors and arrays without pickle, for senders that are not trusted.

The tree is written in preorder: a letter for each node, a flat msgpack array of values, and then
raw bytes. Nothing in it nests or states a size that is then allocated: containers grow as their
items arrive, and a tensor must match the frame that came with it.
"""

from __future__ import annotations

import collections
import dataclasses
import importlib
import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from . import _rebuild
from ._memory import DTYPE_NAMES, DTYPES, Frames, array_bytes, flat_bytes, region_of, view_of
from ._typed import check_keys, simplified

MAX_DEPTH = 100
MAX_ITEMS = 1_000_000
MAX_DIMENSIONS = 64
MAX_EQUAL_HASHES = 64  # among one container's keys; each costs as much as all before it

_LENGTHS = struct.Struct("<QQ")  # of the letters, and of the values
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"l": list, "t": tuple, "s": set, "f": frozenset, "z": torch.Size}
_MAPPINGS: dict[str, Any] = {"d": dict, "o": collections.OrderedDict}
_LETTERS = {kind: letter for letter, kind in (_SEQUENCES | _MAPPINGS).items()}
# Numbers, fixed-width strings and times. No objects, no records, and no unit that is zero.
_NUMPY_DTYPE = re.compile(r"[<>|]([biufcSU][1-9][0-9]*|[mM]8(\[([1-9][0-9]*)?[a-zA-Z]{1,2}\])?)")
_ML_DTYPE = re.compile(r"b?(float|u?int|complex)[0-9][0-9a-z_]*")
_decoder = msgspec.msgpack.Decoder(list[bool | int | float | str | None])


def dump_plain(obj: Any, typed: bool = False) -> Frames:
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

    def add_blob(letter: str, blob: bytes) -> None:
        add(letter, len(blob))
        blobs.append(blob)

    def add_shaped(letter: str, shape: tuple[int, ...], *details: Any) -> None:
        if len(shape) > MAX_DIMENSIONS:
            raise ValueError(f"more than {MAX_DIMENSIONS} dimensions need allow_pickle=True")
        add(letter, *details, len(shape), *shape)

    def walk(node: Any, depth: int) -> None:
        kind = type(node)
        if kind is int and not -(2**63) <= node < 2**64:
            add_blob("I", node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True))
        elif kind is str and not node.isascii():  # msgpack refuses lone surrogates
            add_blob("u", node.encode("utf-8", "surrogatepass"))
        elif kind in _SCALARS:
            add("v", node)
        elif kind in _LETTERS:
            if depth == MAX_DEPTH:
                raise ValueError(f"a cycle, or nesting past {MAX_DEPTH}, needs allow_pickle=True")
            if isinstance(node, dict | set | frozenset):
                _check_hashes(node)
                check_keys(node)
            add(_LETTERS[kind], len(node))
            for item in (
                (x for pair in node.items() for x in pair) if isinstance(node, dict) else node
            ):
                walk(item, depth + 1)
        elif kind in (bytes, bytearray):
            add_blob("b" if kind is bytes else "B", node)
        elif kind is complex:
            add("c", node.real, node.imag)
        elif kind is torch.dtype:
            add("y", DTYPE_NAMES[node])
        elif kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(node):
            letter = "T" if kind is torch.Tensor else "P"
            add_shaped(letter, node.shape, DTYPE_NAMES[node.dtype], node.requires_grad)
            owners.append(region := region_of(flat_bytes(node).cpu()))
            frames.append(view_of(region))
        elif (kind is np.ndarray or isinstance(node, np.generic)) and (name := _name(node)):
            add_shaped("A" if kind is np.ndarray else "n", node.shape, name)
            frames.append(array_bytes(node))
        elif typed and (simple := simplified(node)) is not node:
            walk(simple, depth)
        else:
            what = f"this {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
            raise TypeError(f"{what} is not plain data, so it needs allow_pickle=True")

    try:
        walk(obj, 0)
    finally:  # `walk` is in a cycle with itself, and would keep every tensor until a gc
        result, frames, owners = frames, Frames(), []
    parts = "".join(letters).encode(), msgspec.msgpack.encode(scalars)
    result[0] = b"".join([_LENGTHS.pack(*map(len, parts)), *parts, *blobs])
    return result


def _is_dense(tensor: torch.Tensor) -> bool:
    special = DTYPE_NAMES[tensor.dtype].startswith("q") or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not special


def _name(array: Any) -> str | None:
    dtype = np.asarray(array).dtype
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name if dtype.isnative else None
    return dtype.str if _NUMPY_DTYPE.fullmatch(dtype.str) and not dtype.metadata else None


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if _NUMPY_DTYPE.fullmatch(name):
        return np.dtype(name)
    if not _ML_DTYPE.fullmatch(name):
        raise ValueError(f"the dtype {name!r}")
    dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    return dtype


def _check_hashes(keys: Any) -> None:
    if len(keys) > MAX_EQUAL_HASHES < max(collections.Counter(map(hash, keys)).values()):
        raise ValueError(f"more than {MAX_EQUAL_HASHES} keys have the same hash")


def load_plain(head: memoryview, buffers: Iterator[memoryview]) -> Any:
    try:
        count, size = _LENGTHS.unpack_from(head)
        if count > MAX_ITEMS:
            raise ValueError(f"more than {MAX_ITEMS:,} items")
        letters, rest = head[_LENGTHS.size :][:count], head[_LENGTHS.size + count :]
        if size > len(rest) or _stated_length(rest) > size:
            raise StopIteration
        scalars = iter(_decoder.decode(rest[:size]))
        reader = _Reader(iter(str(letters, "ascii")), scalars, io.BytesIO(rest[size:]), buffers)
        result = reader.node(0)
        if any(True for unread in vars(reader).values() for _ in unread):
            raise ValueError("data is left over")
    except StopIteration:
        raise ValueError("the frames are not valid: some are missing, or cut short") from None
    except Exception as error:  # whatever numpy, torch or msgspec make of a bad value
        text = f"{type(error).__name__}: {error!s:.200}"
        raise ValueError(f"the frames are not valid: {text}") from None
    return result


def _stated_length(array: memoryview) -> int:
    """Some releases of msgspec make a list of this length before they read an item."""
    width = {0xDC: 2, 0xDD: 4}.get(array[0], 0)
    return int.from_bytes(array[1 : 1 + width], "big")


@dataclasses.dataclass
class _Reader:
    letters: Iterator[str]
    scalars: Iterator[Any]
    blobs: io.BytesIO
    buffers: Iterator[memoryview]

    def blob(self) -> bytes:
        size = self.take(int)
        blob = self.blobs.read(size)
        if len(blob) < size:
            raise StopIteration
        return blob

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
            paired = letter in _MAPPINGS
            items = [self.node(depth + 1) for _ in range(self.take(int) << paired)]
            if paired:
                _check_hashes(keys := items[::2])
                return _MAPPINGS[letter](zip(keys, items[1::2], strict=True))
            if letter in "sf":
                _check_hashes(items)
            return _SEQUENCES[letter](items)
        if letter in "TP":
            dtype, requires_grad = DTYPES[self.take(str)], self.take(bool)
            tensor = self.tensor(dtype).requires_grad_(requires_grad)
            return tensor if letter == "T" else torch.nn.Parameter(tensor, requires_grad)
        if letter in "An":
            array = self.array(self.take(str))
            return array if letter == "A" else array.reshape(())[()]
        if letter == "I":
            return int.from_bytes(self.blob(), "little", signed=True)
        if letter in "bB":
            return self.blob() if letter == "b" else bytearray(self.blob())
        if letter == "u":
            return self.blob().decode("utf-8", "surrogatepass")
        if letter == "c":
            return complex(self.take(float), self.take(float))
        if letter == "y":
            return DTYPES[self.take(str)]
        raise ValueError(f"unknown node {letter!r}")

    def shape_and_data(self, itemsize: int) -> tuple[tuple[int, ...], memoryview]:
        dimensions = self.take(int)
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(f"more than {MAX_DIMENSIONS} dimensions")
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
        dtype = _numpy_dtype(name)
        shape, data = self.shape_and_data(dtype.itemsize)
        if dtype.kind == "U" and data and np.frombuffer(data, name[0] + "u4").max() > 0x10FFFF:
            raise ValueError("text that is not Unicode")
        return _rebuild.array(data, dtype, shape, "C", None)
