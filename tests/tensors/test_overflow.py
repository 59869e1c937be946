"""No cast turns a finite value into an infinity without a word."""

import math
import warnings

import numpy as np
import pytest
import torch

from safeproc import broadcast, tensors

from harness import run_ranks

CASTS = {
    "cast_floating": tensors.cast_floating,
    "a tensor": tensors.as_tensor,
    "an array": lambda values, dtype: tensors.as_tensor(values.numpy(), dtype),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_mask_stays_finite_in_silence(cast, dtype):
    lowest = torch.finfo(torch.float32).min
    mask = torch.tensor([[0, lowest], [lowest, lowest], [0, -math.inf]])
    assert mask.to(dtype).softmax(-1).isnan().any()
    result = CASTS[cast](mask, dtype)
    assert result.softmax(-1).tolist() == [[1, 0], [0.5, 0.5], [1, 0]]
    assert result[2, 1] == -math.inf and mask[1, 1] == lowest


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (torch.tensor([1e5, math.nan]), torch.float16),
        (torch.tensor([1e5], dtype=torch.bfloat16), torch.float16),
        (torch.tensor([1e5]), torch.float8_e5m2),
        (np.array([70_000]), torch.float16),
        ([1e300], torch.float32),
        (np.array([1e300 + 1j]), torch.complex64),
    ],
)
def test_any_other_value_is_clamped_with_a_warning(data, dtype):
    with pytest.warns(RuntimeWarning, match="overflows"):
        result = tensors.as_tensor(data, dtype)
    assert result.dtype == dtype and result[0].item().real == torch.finfo(dtype).max


def test_what_fits_is_cast_as_torch_casts_it():
    values = torch.tensor([65510.0, -65504, 1e-9, math.inf], requires_grad=True)
    result = tensors.cast_floating(values, "float16")
    assert result.equal(values.half()) and result.requires_grad


@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, lambda row: torch.nested.nested_tensor([row], layout=torch.jagged)],
    ids=["sparse", "nested"],
)
def test_other_layouts_warn_at_the_callers_line(make):
    with pytest.warns(RuntimeWarning, match="become infinite") as caught:
        tensors.cast_floating({"deep": [make(torch.tensor([0, 1e9]))]}, torch.float16)
    assert caught[0].filename == __file__


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", ["vmap", "make_fx", "compile", "compile a dict"])
def test_a_cast_whose_values_cannot_be_seen_clamps(transform):
    def work(rank, store):
        from torch.fx.experimental.proxy_tensor import make_fx

        def cast(values):
            return tensors.cast_floating(values, torch.float16)

        def cast_in_dict(values):
            return cast({"a": [values]})["a"][0]

        warnings.filterwarnings("ignore", "Dynamo")  # it remarks on the walk through a container
        transformed = {
            "vmap": lambda: torch.vmap(cast),
            "make_fx": lambda: make_fx(cast)(torch.ones(2)),
            "compile": lambda: torch.compile(cast, fullgraph=True, backend="eager"),
            "compile a dict": lambda: torch.compile(cast_in_dict, backend="eager"),
        }[transform]()
        return transformed(torch.tensor([1e9, 1])).tolist()

    assert run_ranks(work, 1, init=False) == [[65504, 1]]


@pytest.mark.slow
def test_one_ranks_shard_is_clamped_with_no_collective():
    def work(rank):
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh

        local = torch.tensor([torch.finfo(torch.float32).max if rank else 1])
        terms = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Partial()])
        return tensors.cast_floating(terms, torch.float16).to_local().item()

    assert run_ranks(work) == [1, 65504]


def test_a_weight_update():
    def work(rank):
        weights = {"w": torch.zeros(2, dtype=torch.float16) if rank else torch.tensor([1e9, 1])}
        if rank:
            broadcast.receive_weights(weights)
        else:
            with pytest.warns(RuntimeWarning, match="overflows"):
                broadcast.send_weights(weights)
        return weights["w"].tolist()

    assert run_ranks(work) == [[1e9, 1], [65504, 1]]
