import argparse
import collections
import collections.abc
import dataclasses
import enum
import gc
import types
import typing
import weakref

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from safeproc.codec import encode
from safeproc.tensors import cast_floating, map_tensors, to_numpy


class Pair(typing.NamedTuple):
    x: object
    y: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    late: int = dataclasses.field(init=False)


@dataclasses.dataclass
class Checked:
    x: object

    def __post_init__(self):
        assert self.x.dtype == torch.float32


class Message(msgspec.Struct, frozen=True):
    x: object


class AttrDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError


class Wrapper(collections.abc.Mapping):
    def __init__(self, x):
        self._inner = {"x": x}

    def __getitem__(self, key):
        return self._inner[key]

    def __iter__(self):
        return iter(self._inner)

    def __len__(self):
        return 1


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


def object_array(x):
    array = np.empty(2, object)
    array[0], array[1] = x, [1, 2]
    return array


def child_of(container):
    if isinstance(container, collections.abc.Mapping):
        return container["x"]
    return container.x if hasattr(container, "x") else next(iter(container))


KEYED = [
    *(
        lambda x, kind=kind: kind({"x": x})
        for kind in (
            dict,
            collections.OrderedDict,
            collections.UserDict,
            collections.ChainMap,
            types.MappingProxyType,
            ReadOnly,
        )
    ),
    lambda x: collections.defaultdict(list, x=x),
    lambda x: types.SimpleNamespace(x=x),
    lambda x: argparse.Namespace(x=x),
    *(Pair, Frozen, Checked, Message, AttrDict, Wrapper),
]
UNKEYED = [
    *(
        lambda x, kind=kind: kind([x])
        for kind in (list, tuple, set, frozenset, collections.deque, collections.UserList)
    ),
    lambda x: Point(x, 1),
    lambda x: x.max(0),
    object_array,
]


@pytest.mark.parametrize("make", KEYED + UNKEYED)
def test_each_container_keeps_its_type_and_the_input_is_left_alone(make):
    tree = make(torch.ones(2))
    cast = cast_floating(tree, torch.bfloat16)
    assert type(cast) is type(tree)
    assert child_of(cast).dtype == torch.bfloat16
    assert child_of(tree).dtype == torch.float32


@pytest.mark.parametrize("make", KEYED)
def test_exclude_matches_keys_and_fields_at_any_depth(make):
    tree = {"outer": [make(torch.ones(2))]}
    for exclude, dtype in [("x", torch.float32), (["outer"], torch.float32), ("data", torch.half)]:
        cast = cast_floating(tree, torch.half, exclude=exclude)
        assert child_of(cast["outer"][0]).dtype == dtype


def test_what_containers_carry_besides_items():
    ring, default, state, attrs, array = map_tensors(
        torch.neg,
        (
            collections.deque([1], maxlen=3),
            collections.defaultdict(list),
            torch.nn.Linear(1, 1).state_dict(),
            AttrDict(torch.ones(())),
            object_array(torch.ones(2)),
        ),
    )
    assert (ring.maxlen, default["new"], list(state)) == (3, [], ["weight", "bias"])
    assert state._metadata == {"": {"version": 1}}
    assert attrs.x is attrs["x"]
    assert array[1] == [1, 2]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = cast_floating(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]), "half", device="meta")
    assert packed.data.is_meta and packed.batch_sizes.is_cpu


def test_other_objects_pass_through():
    colour = enum.Enum("Colour", {"RED": (1, 0)}, type=tuple).RED
    leaves = [
        "text",
        b"raw",
        range(3),
        np.ones(2),
        torch.nn.ReLU(),
        Frozen,
        colour,
        memoryview(b""),
    ]
    assert all(a is b for a, b in zip(cast_floating(leaves, "half"), leaves, strict=True))
    assert type(cast_floating(torch.Size([1]), "half")) is torch.Size


def test_only_ordinary_floats_change():
    raw = torch.zeros(2, dtype=torch.uint8)
    batch = {
        "pixels": torch.rand(2, dtype=torch.float64),
        "timestep": torch.tensor(997.3),
        "ids": torch.tensor([100_001]),
        "mask": torch.tensor([True]),
        "phase": torch.tensor([1j]),
        "fp8": raw.view(torch.float8_e4m3fn),
        "fp4": raw.view(torch.float4_e2m1fn_x2),
    }
    assert batch["timestep"].bfloat16() == torch.tensor(996.0).bfloat16()
    assert batch["fp8"].is_floating_point() and batch["fp4"].is_floating_point()
    cast = cast_floating(batch, torch.bfloat16, exclude=["timestep"])
    assert [key for key in batch if cast[key] is not batch[key]] == ["pixels"]

    moved = cast_floating(batch, torch.bfloat16, device="meta", exclude=["timestep"])
    assert all(moved[key].is_meta and moved[key].dtype == cast[key].dtype for key in batch)


def test_tied_tensors_stay_tied_unless_one_is_excluded():
    weight = torch.ones(2)
    cast = cast_floating({"a": weight, "b": weight, "c": weight}, torch.half, exclude="b")
    assert cast["a"] is cast["c"] is not weight
    assert cast["b"] is weight


def test_a_child_may_point_at_its_parent():
    tree = {"x": torch.ones(1)}
    tree["children"] = (types.SimpleNamespace(parent=tree),)
    mapped = map_tensors(to_numpy, tree)
    assert mapped["children"][0].parent is mapped
    assert isinstance(mapped["x"], np.ndarray)


TREES = st.recursive(
    st.integers(0, 99) | st.text(max_size=2),
    lambda trees: st.lists(trees) | st.tuples(trees) | st.dictionaries(st.integers(), trees),
    max_leaves=12,
)


@given(TREES)
def test_mapping_keeps_the_structure(tree):
    def with_tensors(node):
        if isinstance(node, dict):
            return {key: with_tensors(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(with_tensors, node))
        return torch.tensor(node) if isinstance(node, int) else node

    assert repr(map_tensors(torch.Tensor.item, with_tensors(tree))) == repr(tree)


@pytest.mark.parametrize(
    ("tree", "dtype", "error", "text"),
    [
        ([], torch.int64, ValueError, "cannot cast to torch.int64"),
        ([], torch.float8_e4m3fn, ValueError, "write_cache"),
        ([], "auto", TypeError, "not a torch dtype"),
        (torch.nn.ReLU(), torch.half, TypeError, "state_dict"),
        ({}.values(), torch.half, TypeError, "pass a list or a dict"),
        (iter([]), torch.half, TypeError, "pass a list or a dict"),
    ],
)
def test_refusals_name_the_cause(tree, dtype, error, text):
    with pytest.raises(error, match=text):
        cast_floating(tree, dtype)


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="function first"):
        map_tensors([torch.ones(1)], torch.neg)


def test_exclude_matches_a_part_of_a_dotted_key():
    state = dict.fromkeys(["l.0.scale", "l.0.scaled"], torch.ones(1))
    cast = cast_floating(state, torch.bfloat16, exclude=["scale"])
    assert [tensor.dtype for tensor in cast.values()] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    "use",
    [lambda tree: cast_floating(tree, "bfloat16"), lambda tree: encode(tree, allow_pickle=False)],
)
def test_no_tensor_waits_for_the_garbage_collector(use):
    tensor = torch.ones(4)
    storage = weakref.ref(tensor.untyped_storage())
    gc.disable()
    try:
        use({"a": [tensor]})
        del tensor
        assert storage() is None
    finally:
        gc.enable()
