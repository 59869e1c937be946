import array
import gc
import mmap

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

from safeproc.tensors import as_tensor, to_numpy

ML_DTYPES = [
    kind
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([np.int64(4096), np.int64(1)], torch.int64, [4096, 1]),
        (np.zeros((2, 3)).strides, torch.int64, [24, 8]),
        ([[np.int32(1), 2], np.array([3, 4])], torch.int64, [[1, 2], [3, 4]]),
        ([np.uint64(1)], torch.uint64, [1]),
        ([np.uint64(2**62 + 1), np.int64(-1)], torch.int64, [2**62 + 1, -1]),
        ([2**64 - 1, 1], torch.uint64, [2**64 - 1, 1]),
        (np.array([np.int64(1), 2], dtype=object), torch.int64, [1, 2]),
        (np.int64(3), torch.int64, 3),
        (np.ulonglong(3), torch.uint64, 3),
        ([np.float64(0.1)], torch.float64, [0.1]),
        ([np.bool_(True), False], torch.bool, [True, False]),
        ([ml_dtypes.bfloat16(1.5)], torch.bfloat16, [1.5]),
        ([ml_dtypes.bfloat16(1.5), 0.1], torch.float64, [1.5, 0.1]),
        ([ml_dtypes.bfloat16(1.5), np.float16(2), 1000], torch.float64, [1.5, 2, 1000]),
        ([ml_dtypes.bfloat16(1.5), ml_dtypes.float8_e5m2(2)], torch.float64, [1.5, 2]),
        ([1, 2.5], torch.float32, [1, 2.5]),
        (1j, torch.complex64, 1j),
        (range(2), torch.int64, [0, 1]),
        ([], torch.float32, []),
        ([torch.ones(1).bfloat16(), torch.zeros(1).bfloat16()], torch.bfloat16, [[1], [0]]),
        (b"ab", torch.uint8, [97, 98]),
        (b"", torch.uint8, []),
        (memoryview(b"abc")[::2], torch.uint8, [97, 99]),
        (array.array("h", [-1, 2]), torch.int16, [-1, 2]),
    ],
)
def test_values_and_dtype(data, dtype, values):
    tensor = as_tensor(data)
    assert (tensor.dtype, tensor.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    "data",
    [
        [np.uint64(1)],
        [ml_dtypes.bfloat16(1)],
        np.ones(2, ml_dtypes.bfloat16),
        np.arange(3)[::-1],
        np.arange(3, dtype=">i4"),
        np.zeros(3, "i1,i4")["f1"],
        np.array([1, 2], dtype=object),
    ],
)
def test_what_torch_refuses(data):
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        torch.as_tensor(data)
    assert as_tensor(data).tolist() == np.asarray(data).tolist()


@pytest.mark.parametrize("wrap", [bytes, memoryview, lambda b: np.frombuffer(b, np.uint8)])
@pytest.mark.parametrize("dtype", [None, torch.uint8, torch.int16])
def test_immutable_memory_is_never_aliased(wrap, dtype):
    data = bytes(range(8))
    as_tensor(wrap(data), dtype).fill_(9)
    assert list(data) == list(range(8))


def test_dlpack_refuses_or_aliases_a_read_only_array():
    data = bytes(range(8))
    try:
        torch.from_dlpack(np.frombuffer(data, np.uint8)).fill_(9)
    except BufferError as error:
        assert "readonly" in str(error)
    else:
        assert list(data) == [9] * 8


def test_a_read_only_mapping_is_copied():
    """Writing to an alias of it would be a segmentation fault."""
    with mmap.mmap(-1, 8, prot=mmap.PROT_READ) as mapping:
        assert as_tensor(mapping, torch.int32).add_(1).tolist() == [1, 1]


def test_a_dlpack_producer_is_copied():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    source = torch.zeros(2)
    assert as_tensor(Foreign(source)).add_(1).tolist() == [1, 1]
    assert not source.any()


def test_writable_memory_is_shared_and_kept_alive():
    source = np.zeros((400, 600), np.float32)
    for view in source, source.T, source[1:, ::2], source.view(ml_dtypes.bfloat16), source[None]:
        assert as_tensor(view).data_ptr() == view.ctypes.data
    buffer, tensor = bytearray(4), torch.ones(2)
    as_tensor(buffer, torch.int32).fill_(-1)
    assert buffer == b"\xff" * 4
    assert as_tensor(tensor, "float32", "cpu") is tensor
    kept = as_tensor(np.ones(2**22))
    gc.collect()
    assert kept.sum() == 2**22


@pytest.mark.parametrize(
    "data",
    [torch.zeros(1).expand(3), np.broadcast_to(0.0, 3), np.broadcast_arrays(0.0, np.ones(3))[0]],
)
def test_broadcast_data_becomes_writable(data):
    tensor = as_tensor(data)
    tensor[0] = 1
    assert tensor.tolist() == [1, 0, 0]


def test_an_inference_tensor_becomes_writable():
    with torch.inference_mode():
        result = torch.ones(1)
        assert as_tensor(result) is result
    assert as_tensor(result).add_(1).item() == 2
    with pytest.raises(RuntimeError, match="inference tensor"):
        result.add_(1)


NUMPY_DTYPES = st.sampled_from([np.dtype(order + c) for order in "<>" for c in "?bBhHiIlLqQefdFD"])


@given(
    arrays.arrays(NUMPY_DTYPES, arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([1, 2, -1]),
    st.booleans(),
)
def test_any_layout_keeps_its_bits(source, step, writeable):
    source = source.T[::step] if source.ndim else source
    source.flags.writeable = writeable
    back = to_numpy(as_tensor(source))
    assert (back.dtype.name, back.shape) == (source.dtype.name, source.shape)
    assert back.tobytes() == source.astype(back.dtype).tobytes()
    assert writeable or not np.shares_memory(back, source)


@pytest.mark.parametrize("kind", ML_DTYPES)
def test_every_ml_dtype_keeps_its_values(kind):
    with np.errstate(all="ignore"):
        source = np.array([0, 1, -1, 0.5, 3, 7, 300], np.float32).astype(kind)
        expected = source.astype(np.complex64)
    tensor = as_tensor(source)
    np.testing.assert_array_equal(to_numpy(tensor), expected)
    if hasattr(torch, kind.__name__) and "int" not in kind.__name__:
        assert tensor.dtype == getattr(torch, kind.__name__)


def test_dtype_converts_numbers_and_reads_bytes():
    assert as_tensor([0.1], np.float64).item() == 0.1
    assert as_tensor(np.array([192, 63], np.uint8), " torch.BFloat16").tolist() == [192, 63]
    assert as_tensor(b"\xc0\x3f", torch.bfloat16).tolist() == [1.5]
    assert as_tensor(memoryview(bytearray(9))[1:], torch.float64).tolist() == [0]
    assert as_tensor([np.int64(1)], device="meta").is_meta
    with torch.device("meta"):
        assert as_tensor([1]).tolist() == [1]


@pytest.mark.parametrize(
    ("data", "dtype", "error", "text"),
    [
        (["a"], None, TypeError, "numbers, not str"),
        ([1, None], None, TypeError, "None"),
        ({"a": 1}, None, TypeError, "not dict"),
        (np.zeros(1, "M8[s]"), None, TypeError, "datetime64"),
        ([[1], [1, 2]], None, ValueError, "inhomogeneous"),
        ([torch.ones(1), torch.ones(2)], None, ValueError, "ragged"),
        ([2**63, -1], None, ValueError, "no 64-bit integer type"),
        ([np.int64(2**31)], torch.int32, ValueError, "do not fit torch.int32"),
        (np.array([2**63], np.uint64), torch.int64, ValueError, "do not fit"),
        (b"abc", torch.float16, ValueError, "3 bytes"),
        (np.ma.array([1], mask=[True]), None, ValueError, "mask"),
        ([1], "fp8", TypeError, "not a torch dtype"),
    ],
)
def test_refusals_name_the_cause(data, dtype, error, text):
    with pytest.raises(error, match=text):
        as_tensor(data, dtype)


def test_integers_in_tensors_do_not_wrap():
    assert as_tensor(torch.tensor([255]), torch.uint8).tolist() == [255]
    for data in (torch.tensor([300]), [torch.tensor(-1)]):
        with pytest.raises(ValueError):
            as_tensor(data, torch.uint8)
