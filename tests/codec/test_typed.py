"""Dataclasses and Structs without pickle, decoded to a type that the receiver names."""

import dataclasses
import enum
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pytest
import torch
from codec.kinds import Box, all_bytes, assert_same, ramp

from safeproc import codec


class Reason(enum.IntEnum):
    STOP = 1


class Span(NamedTuple):
    start: int
    scores: torch.Tensor


@dataclasses.dataclass
class Sampling:
    temperature: float = 1.0
    bias: torch.Tensor | None = None


class Add(msgspec.Struct, tag=True, rename="camel", kw_only=True):
    request_id: str
    embeds: torch.Tensor
    sampling: Sampling
    ids: np.ndarray
    dtype: torch.dtype
    shape: torch.Size
    extra: Any = None
    note: str | msgspec.UnsetType = msgspec.UNSET


class Abort(msgspec.Struct, tag="abort"):
    reason: Reason


class Output(msgspec.Struct, array_like=True, tag=7, omit_defaults=True, gc=False):
    spans: list[Span]
    by_layer: dict[int, torch.Tensor]


def through(obj, kind):
    frames = codec.encode(obj, allow_pickle=False, typed=True)
    return codec.decode(frames, allow_pickle=False, type=kind)


def test_records_arrive_with_their_types_and_tensors():
    sent = Add(
        request_id="a",
        embeds=all_bytes(torch.float8_e4m3fn),
        sampling=Sampling(0.5, ramp(3)),
        ids=np.arange(3),
        dtype=torch.bfloat16,
        shape=torch.Size([2]),
        extra={"set": {1}, "tuple": (ramp(2), b"x")},
    )
    got, abort = through([sent, Abort(Reason.STOP)], list[Add | Abort])
    assert type(got) is Add and type(got.sampling) is Sampling and got.note is msgspec.UNSET
    for name in ("request_id", "embeds", "ids", "dtype", "shape", "extra"):
        assert_same(getattr(got, name), getattr(sent, name), name)
    assert_same(vars(got.sampling), vars(sent.sampling))
    assert abort.reason is Reason.STOP

    output = through(Output([Span(1, ramp(2))], {4: ramp(3)}), Output)
    assert type(output.spans[0]) is Span
    assert_same([*output.spans[0], output.by_layer], [1, ramp(2), {4: ramp(3)}])


class Sparse(msgspec.Struct, omit_defaults=True):
    first: int = None
    second: int = 2


class Short(Sparse, array_like=True):
    third: int = None
    last: int | msgspec.UnsetType = msgspec.UNSET


@pytest.mark.parametrize("sent", [Sparse(), Sparse(second=3), Short(1), Short(1, 2, 3)])
def test_what_msgspec_leaves_out_is_left_out(sent):
    assert through((Reason.STOP, sent), tuple[Reason, type(sent)]) == (Reason.STOP, sent)


def test_with_no_type_a_record_arrives_as_its_fields():
    assert through(Sampling(), None) == {"temperature": 1.0, "bias": None}
    assert b"Sampling" not in bytes(codec.encode(Sampling(), allow_pickle=False, typed=True)[0])


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        ({"temperature": "hot"}, r"no Sampling: Expected `float`, got `str` - at `\$.temperature`"),
        ({"bias": [1.0]}, r"Expected `Tensor`, got `list` - at `\$.bias`"),
        (np.arange(2), "no Sampling"),
    ],
)
def test_a_message_of_another_shape_is_a_value_error(sent, text):
    with pytest.raises(ValueError, match=text):
        through(sent, Sampling)


def test_a_field_that_is_not_plain_and_a_cycle_are_refused():
    with pytest.raises(TypeError, match="range is not plain data"):
        through(Box(range(2)), Box)
    with pytest.raises(TypeError, match="a record as a key"):
        through({Box(1)}, set[Box])
    cycle = Box(None)
    cycle.content = cycle
    with pytest.raises(ValueError, match="a cycle"):
        through(cycle, Box)


def test_a_pickled_record_passes_its_own_type_alone():
    assert codec.decode(codec.encode(Sampling(2.0)), type=Sampling) == Sampling(2.0)
    with pytest.raises(ValueError, match="no Abort"):
        codec.decode(codec.encode(Sampling()), type=Abort)
