"""Hypothesis strategies for nested objects with tensors and arrays in them."""

import collections
import math

import numpy as np
import torch
from codec.kinds import UNQUANTIZED, Box
from hypothesis import strategies as st

_shapes = st.lists(st.integers(0, 4), max_size=4)
_seeds = st.integers(0, 2**16)
_NUMPY_DTYPES = ["?", "u1", ">i2", "<u8", "f2", ">f8", "c8", "S3", "M8[ns]", ">m8[3D]"]


def _noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@st.composite
def tensors(draw):
    """Any dtype, shape, offset and strides: gaps, overlaps and zeros too."""
    dtype, shape = draw(st.sampled_from(UNQUANTIZED)), draw(_shapes)
    strides = [draw(st.integers(0, 7)) for _ in shape]
    if draw(st.booleans()):
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offset = draw(st.integers(0, 3))
    count = offset + 1 + sum(n * step for n, step in zip(shape, strides, strict=True))
    memory = torch.from_numpy(_noise(draw(_seeds), count * dtype.itemsize))
    tensor = memory.view(dtype).as_strided(shape, strides, offset)
    return tensor.requires_grad_(dtype.is_floating_point and draw(st.booleans()))


@st.composite
def arrays(draw):
    dtype, shape = np.dtype(draw(st.sampled_from(_NUMPY_DTYPES))), draw(_shapes)
    array = _noise(draw(_seeds), math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape]
    array = array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


_text = st.lists(st.integers(0, 127) | st.sampled_from([0xE9, 0xD800, 0x10FFFF]), max_size=5).map(
    lambda points: "".join(map(chr, points))
)
_keys = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | _text | st.binary(max_size=5)
_leaves = st.one_of(
    tensors(),
    arrays(),
    _keys,
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=5).map(bytearray),
    st.sets(_keys, max_size=3),
    st.frozensets(_keys, max_size=3),
    st.sampled_from([*UNQUANTIZED[:3], torch.Size([2, 0]), np.int64(3), np.float32("nan")]),
)


def _containers(items):
    lists = st.lists(items, max_size=4)
    dicts = st.dictionaries(_keys | st.tuples(_keys), items, max_size=4)
    return lists | lists.map(tuple) | dicts | dicts.map(collections.OrderedDict)


plain_objects = st.recursive(_leaves, _containers, max_leaves=8)
objects = st.recursive(_leaves, lambda items: _containers(items) | items.map(Box), max_leaves=8)
