"""No cast turns a finite value into an infinity without a word."""

import math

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


def test_a_sparse_tensor_warns():
    with pytest.warns(RuntimeWarning, match="become infinite"):
        tensors.cast_floating(torch.tensor([0, 1e9]).to_sparse(), torch.float16)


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
