import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

from safeproc.tensors import as_tensor, to_numpy

from harness import in_child

NARROW = sorted(
    name
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and name.startswith(("float8", "bfloat16"))
)


@pytest.mark.parametrize("name", NARROW)
def test_every_bit_pattern_widens_exactly(name):
    dtype = getattr(torch, name)
    bits = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}").reshape(16, -1).T
    tensor, twin = torch.from_numpy(bits).view(dtype), bits.view(getattr(ml_dtypes, name))
    with pytest.raises(TypeError, match="Got unsupported ScalarType"):
        tensor.numpy()
    wide, kept = to_numpy(tensor), to_numpy(tensor, keep_dtype=True)
    assert (wide.dtype, kept.dtype) == (np.float32, twin.dtype)
    np.testing.assert_array_equal(wide, twin.astype(np.float32))
    assert kept.tobytes() == twin.tobytes()
    assert as_tensor(kept).dtype == dtype


def test_large_logprobs_that_need_grad():
    tensor = torch.tensor(1e30, dtype=torch.bfloat16, requires_grad=True)
    assert tensor.half().isinf()
    assert to_numpy(tensor) == tensor.item() == float(to_numpy(tensor, keep_dtype=True))


def test_packed_fp4_is_unpacked_low_half_first():
    packed = torch.arange(256, dtype=torch.uint8).view(16, 16).view(torch.float4_e2m1fn_x2)
    with pytest.raises(TypeError, match="Got unsupported ScalarType"):
        packed.numpy()
    codes = np.array([(byte & 15, byte >> 4) for byte in range(256)], np.uint8).reshape(16, 32)
    twin = codes.view(ml_dtypes.float4_e2m1fn)
    assert to_numpy(packed).tobytes() == twin.astype(np.float32).tobytes()
    kept = to_numpy(packed, keep_dtype=True)
    assert (kept.dtype, kept.shape, kept.tobytes()) == (twin.dtype, twin.shape, twin.tobytes())
    assert to_numpy(packed[2, 7]).tolist() == [6, 1]


def test_lazy_sparse_and_quantized_tensors():
    number = torch.tensor([1 + 2j])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls these two experimental and deprecated
        half = number.to(torch.complex32)
        quantized = torch.quantize_per_tensor(torch.tensor([1.5]), 0.5, 0, torch.qint8)
    for tensor, values in [
        (number.conj(), [1 - 2j]),
        (number.conj().imag, [-2]),
        (half, [1 + 2j]),
        (quantized, [1.5]),
        (torch.eye(2).bfloat16().to_sparse(), [[1, 0], [0, 1]]),
    ]:
        with pytest.raises((TypeError, RuntimeError)):
            tensor.numpy()
        assert to_numpy(tensor).tolist() == values


def test_what_numpy_has_is_not_copied():
    tensor = torch.ones(3, dtype=torch.float16, requires_grad=True)
    array = to_numpy(tensor)
    assert (array.dtype, array.ctypes.data) == (np.float16, tensor.data_ptr())
    assert to_numpy(array) is array


def test_refusals_name_the_cause(monkeypatch):
    with pytest.raises(ValueError, match="meta device"):
        to_numpy(torch.empty(1, device="meta"))
    with pytest.raises(TypeError, match="view it as uint8"):
        to_numpy(torch.zeros(1, dtype=torch.uint8).view(torch.bits8))
    with pytest.raises(TypeError, match="map_tensors"):
        to_numpy([torch.ones(1)])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert to_numpy(torch.ones(1).bfloat16()) == 1
    with pytest.raises(ImportError, match="pip install"):
        to_numpy(torch.ones(1).bfloat16(), keep_dtype=True)


@pytest.mark.gpu
@in_child
def test_to_a_gpu_and_back():
    source = np.frombuffer(b"\xc0\x3f", ml_dtypes.bfloat16)
    tensor = as_tensor(source, device="cuda")
    assert tensor.is_cuda
    assert to_numpy(tensor.requires_grad_()).tolist() == [1.5]
