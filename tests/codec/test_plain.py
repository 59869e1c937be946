"""allow_pickle=False: exact for plain data, and safe on whatever else arrives."""

import collections
import contextlib
import os
import random
import struct
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
import torch
from codec import kinds, strategies
from codec.kinds import UNQUANTIZED, Box, all_bytes, assert_same, ramp
from hypothesis import given, settings, strategies as st

from safeproc import codec
from safeproc.codec._plain import MAX_DEPTH, MAX_ITEMS

from harness import run_ranks


def encode(obj):
    return [bytes(frame) for frame in codec.encode(obj, allow_pickle=False)]


def decode(frames):
    return codec.decode(frames, allow_pickle=False)


def head(letters, values=(), blobs=b""):
    """A first frame, as docs/codec.md lays it out."""
    values = values if isinstance(values, bytes) else msgspec.msgpack.encode(values)
    lengths = struct.pack("<QQ", len(letters), len(values))
    return b"SPRC\x01D" + lengths + letters.encode() + values + blobs


def nest(depth):
    return [nest(depth - 1)] if depth else None


@settings(max_examples=150)
@given(strategies.plain_objects)
def test_nested_objects(obj):
    assert_same(decode(encode(obj)), obj)


def test_every_dtype():
    sent = {dtype: all_bytes(dtype) for dtype in UNQUANTIZED}
    assert_same(decode(encode(sent)), sent)


def test_a_receiver_that_has_not_imported_ml_dtypes():
    frames = encode(kinds.ml_arrays()["bfloat16"])
    assert run_ranks(lambda *_: decode(frames).dtype.name, 1, init=False) == ["bfloat16"]


def test_the_layout_is_the_documented_one():
    obj = {"a": [b"xy", torch.tensor([[1, 2]], dtype=torch.uint8)]}
    assert encode(obj) == [head("dvlbT", [1, "a", 2, 2, "uint8", False, 2, 1, 2], b"xy"), b"\1\2"]
    assert_same(codec.decode(encode(obj)), obj)


def test_each_kind_arrives_exact_or_is_refused():
    refused = set()
    for name, thing in [*kinds.tensors().items(), *(kinds.arrays() | kinds.ml_arrays()).items()]:
        try:
            frames = encode(thing)
        except TypeError as error:
            assert "allow_pickle=True" in str(error)
            refused.add(name)
            continue
        result = decode(frames)
        if isinstance(thing, torch.Tensor):
            vars(thing).clear()  # attributes do not travel
        else:
            assert result.flags.writeable, name
        assert_same(result, thing, name)
    assert {"coo", "quantized", "wrapper", "subclass", "meta", "object", "masked"} <= refused
    assert not refused & {"parameter", "expanded", "conjugate", "bfloat16", "datetime", "text"}


@pytest.mark.parametrize(
    "thing", [Box(1), len, range(2), collections.Counter(), collections.namedtuple("P", "x")(1)]
)
def test_what_is_not_plain_is_refused_by_name(thing):
    with pytest.raises(TypeError, match=f"{type(thing).__name__} is not plain data"):
        encode({"key": [thing]})


@pytest.mark.parametrize("text", ["False", "", b"0", [False]])
def test_allow_pickle_refuses_what_is_no_truth_value(text):
    for use in (codec.encode, codec.decode):
        with pytest.raises(TypeError, match="allow_pickle must be True or False"):
            use(codec.encode(range(3)), allow_pickle=text)
    for off in (0, np.False_, None):
        with pytest.raises(ValueError, match="hold a pickle"):
            codec.decode(codec.encode(range(3), allow_pickle=1), allow_pickle=off)


def test_a_pickle_does_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    first, *rest = map(bytes, codec.encode(Trap()))
    for disguise in (first, first[:5] + b"D" + first[6:], first[6:]):
        with pytest.raises(ValueError):
            decode([disguise, *rest])
    assert not (tmp_path / "ran").exists()
    codec.decode([first, *rest])
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_the_version_is_checked_first(allow_pickle):
    (frame,) = map(bytes, codec.encode(1, allow_pickle=allow_pickle))
    for frames, text in [
        ([b"SPRC\x02X" + frame[6:]], "version 2; this release reads 1"),
        ([b"SPRC\x01X" + frame[6:]], "unknown kind"),
        ([b"hello, world"], "not made by"),
        ([b""], "not made by"),
        ([], "not made by"),
    ]:
        with pytest.raises(ValueError, match=text):
            codec.decode(frames, allow_pickle=allow_pickle)


def test_the_encoder_keeps_to_the_limits():
    assert decode(encode(nest(MAX_DEPTH))) == nest(MAX_DEPTH)
    cycle = []
    cycle.append(cycle)
    doubling = [0]
    for _ in range(60):
        doubling = [doubling, doubling]
    for obj, text in [
        (nest(MAX_DEPTH + 1), "nesting"),
        (cycle, "cycle"),
        (doubling, "items"),
        (torch.empty([1] * 65), "dimensions"),
        ({n * sys.hash_info.modulus for n in range(100)}, "same hash"),
    ]:
        with pytest.raises(ValueError, match=text):
            encode(obj)


COLLIDING = b"".join((n * sys.hash_info.modulus).to_bytes(10, "little") for n in range(200))
HOSTILE = {
    "nesting past": [head("l" * 10_000, [1] * 10_000)],
    "items": [head("l" + "v" * MAX_ITEMS, [MAX_ITEMS])],
    "same hash": [head("s" + "I" * 200, [200] + [10] * 200, COLLIDING)],
    "keys have the same": [head("d" + "Iv" * 200, [200] + [10, 0] * 200, COLLIDING)],
    "cut short": [head("l", [2**40])],
    "are missing": [head("v", b"\xdd\x10\x00\x00\x00")],
    "or cut": [head("b", [2**31], b"abc")],
    "missing, or": [head("T", ["uint8", False, 1, 1])],
    "do not fit": [head("T", ["float32", False, 2, 2**15, 2**15]), b"1234"],
    "fit the shape": [head("A", ["|S100000000", 0]), b"1"],
    "dimensions": [head("T", ["uint8", False, 2**40])],
    "expected": [head("T", ["uint8", False, 2, -1, -1]), b"1"],
    "quantized": [head("T", ["qint8", False, 1, 1]), b"1"],
    "dtype '.O8'": [head("A", ["|O8", 0]), b"12345678"],
    "dtype '<M8": [head("n", ["<M8[0s]", 0]), b"12345678"],
    "dtype 'finfo'": [head("A", ["finfo", 0]), b"1"],
    "not Unicode": [head("n", ["<U1", 0]), b"\xff\xff\xff\xff"],
    "unhashable": [head("sl", [1, 0])],
    "left over": [head("v", [1]), b"more"],
    "is left": [head("v", [1], b"more")],
    "unknown node": [head("?")],
}


@pytest.mark.parametrize("complaint", HOSTILE)
def test_a_claim_is_refused_before_it_costs_memory(complaint):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=complaint):
            decode(HOSTILE[complaint])
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("item", [set(), collections.OrderedDict(), bytearray(), np.empty(0)])
def test_the_dearest_items_cost_memory_in_proportion(item):
    frames = encode([item] * 5000)
    tracemalloc.start()
    try:
        assert len(decode(frames)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 128 * sum(map(len, frames))
    finally:
        tracemalloc.stop()


@settings(max_examples=100)
@given(strategies.plain_objects, st.integers(0, 2**16))
def test_every_corruption_is_a_value_error_or_plain_data(obj, seed):
    chance, frames = random.Random(seed), encode([obj, ramp(2), np.array(["a"]), np.int8(1)])
    for _ in range(40):
        damaged = [bytearray(frame) for frame in frames]
        frame = chance.choice([damaged[0], chance.choice(damaged)])
        start = chance.randrange(len(frame) + 1)
        size = chance.choice([1, 1, 1, 4])
        frame[start : start + size] = chance.randbytes(chance.choice([size, size, 0, 2]))
        with contextlib.suppress(ValueError):
            result = decode(damaged)
            assert_same(decode(encode(result)), result)
    cut = chance.randrange(len(frames[0]))
    for damaged in (frames[:-1], [*frames, b""], [frames[0][:cut], *frames[1:]]):
        with pytest.raises(ValueError):
            decode(damaged)
