"""One of every kind of tensor and array, and what it means for two objects to be the same."""

import collections
import contextlib
import ctypes
import dataclasses
import struct
import warnings

import numpy as np
import torch

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in DTYPES if str(dtype).startswith("torch.q")]
UNQUANTIZED = [dtype for dtype in DTYPES if dtype not in QUANTIZED]


@dataclasses.dataclass(eq=False)
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return self.scale

    def __setstate__(self, state):
        self.scale = state


class ShardedParameter(torch.nn.Parameter):
    pass


class Wrapper(torch.Tensor):
    """Has no memory of its own, like DTensor."""

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Wrapper(function(args[0].inner, *args[1:], **kwargs or {}))


class Intercepting(torch.Tensor):
    """Has memory of its own, and refuses every operation."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Grid(np.ndarray):
    pass


class WithUnit(np.ndarray):
    def __reduce__(self):
        function, arguments, state = super().__reduce__()
        return function, arguments, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


@contextlib.contextmanager
def no_notices():
    """torch warns of beta layouts and deprecated dtypes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def having(thing, **attributes):
    vars(thing).update(attributes)
    return thing


def read_only(array):
    array.flags.writeable = False
    return array


def all_bytes(dtype):
    """Each of the 256 patterns in each byte of an element."""
    raw = torch.arange(256, dtype=torch.uint8).repeat_interleave(dtype.itemsize)
    if dtype not in QUANTIZED:
        return raw.view(dtype)
    count = 256 * {torch.quint4x2: 2, torch.quint2x4: 4}.get(dtype, 1)
    with no_notices():
        tensor = torch._empty_affine_quantized([count], scale=0.5, zero_point=1, dtype=dtype)
    ctypes.memmove(tensor.data_ptr(), raw.data_ptr(), len(raw))
    return tensor


def ramp(*shape):
    return torch.arange(1.0, np.prod(shape) + 1).reshape(shape)


@no_notices()
def tensors():
    waves = torch.complex(ramp(2, 3), -ramp(2, 3))
    holes = ramp(4, 4) * (ramp(4, 4) % 3 == 0)
    rows = [ramp(2, 3), ramp(4, 3)]
    scales, zeros = torch.tensor([0.5, 0.25]).double(), torch.tensor([1, 2])
    with torch.inference_mode():
        inference = ramp(3)
    found = {
        "0-d": torch.tensor(1.5),
        "empty": torch.empty(0, dtype=torch.int16),
        "empty with a shape": torch.empty(3, 0, 5, requires_grad=True),
        "column": ramp(5, 4)[:, 1],
        "one strided element": ramp(5, 4)[2:3, 1],
        "one strided complex element": waves[1:, 1],
        "transposed": ramp(5, 4).T,
        "expanded": ramp(1, 4).expand(3, 4),
        "expanded 0-d": torch.tensor(2.0).expand(1, 3),
        "expanded conjugate": waves[:1].conj().expand(4, 3),
        "overlapping": ramp(8).unfold(0, 4, 1),
        "diagonal": ramp(4, 4).diagonal(),
        "conjugate": waves.conj(),
        "negative": waves.conj().imag,
        "contiguous negative": ramp(3)._neg_view(),
        "zero tensor": torch._efficientzerotensor(2, 3),
        "channels last": ramp(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "requires grad": ramp(3).requires_grad_(),
        "not a leaf": ramp(3).requires_grad_() * 2,
        "inference": inference,
        "in shared memory": ramp(3).share_memory_(),
        "with attributes": having(ramp(3), note="kept", other=ramp(2)),
        "parameter": torch.nn.Parameter(ramp(2, 3).T),
        "frozen parameter": having(torch.nn.Parameter(torch.arange(3), False), output_dim=0),
        "parameter subclass": having(ShardedParameter(ramp(3)), shard=1),
        "buffer": torch.nn.Buffer(ramp(3), persistent=False),
        "subclass": having(ramp(4, 3)[:, 1].as_subclass(Tagged), tag={"a": ramp(2)}),
        "subclass with state": having(ramp(3).as_subclass(Stateful), scale=0.5),
        "wrapper": Wrapper(all_bytes(torch.float8_e5m2)[::2]),
        "dispatch subclass": torch.Tensor._make_subclass(Intercepting, ramp(9)[2:5]),
        "coo": holes.to_sparse(),
        "coo uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], ramp(3), [4]),
        "coo hybrid": holes.to_sparse(1),
        "coo empty": torch.zeros(2, 2).to_sparse(),
        "coo requires grad": holes.to_sparse().requires_grad_(),
        "coo parameter": torch.nn.Parameter(holes.to_sparse()),
        "csr": holes.to_sparse_csr(),
        "csr batched": torch.stack([holes, holes]).bfloat16().to_sparse_csr(),
        "csr requires grad": holes.to_sparse_csr().requires_grad_(),
        "csc": holes.to_sparse_csc(),
        "bsr": holes.to_sparse_bsr((2, 2)),
        "bsc": holes.to_sparse_bsc((2, 2)),
        "quantized": torch.quantize_per_tensor(ramp(2, 3), 0.5, 1, torch.qint8),
        "quantized column": torch.quantize_per_tensor(ramp(5, 3), 0.5, 1, torch.qint32)[:, 1],
        "quantized empty": torch.quantize_per_tensor(torch.empty(0, 2), 0.5, 1, torch.quint8),
        "quantized by channel": torch.quantize_per_channel(
            ramp(2, 3), scales, zeros, 0, torch.quint8
        ),
        "nested": torch.nested.nested_tensor(rows, dtype=torch.bfloat16),
        "nested transposed": torch.nested.nested_tensor(rows).transpose(1, 2),
        "nested requires grad": torch.nested.nested_tensor(rows, requires_grad=True),
        "nested empty": torch.nested.nested_tensor([], dtype=torch.int32),
        "meta": torch.empty(2, 3, dtype=torch.float8_e4m3fn, device="meta").T,
        "meta parameter": torch.nn.Parameter(torch.empty(2, device="meta")),
        "meta wrapper": Wrapper(torch.empty(2, device="meta")),
        "sub-byte strided": all_bytes(torch.uint4).view(16, 16).T[::3],
        "sub-byte expanded": all_bytes(torch.int3)[5:6].expand(4),
        "bool that is not 0 or 1": all_bytes(torch.bool)[::2],
    }
    if torch.backends.mkldnn.is_available():
        found["mkldnn"] = ramp(2, 3).to_mkldnn()
        found["mkldnn requires grad"] = ramp(2, 3).to_mkldnn().requires_grad_()
    return found


@no_notices()
def arrays():
    grid = np.arange(24.0).reshape(4, 6)
    record = np.dtype([("id", ">i2"), ("name", "U3"), ("point", "f4", 2)], align=True)
    records = np.array([(1, "één", (1, 2)), (2, "b", (3, 4)), (3, "", (5, 6))], record)
    found = {
        "0-d": np.array(1.5),
        "empty": read_only(np.empty((0, 3), np.int8)),
        "read-only": np.frombuffer(b"abcdefgh", np.int32),
        "unaligned": np.frombuffer(bytes(range(17)), np.int64, offset=1),
        "fortran": np.asfortranarray(grid),
        "negative strides": grid[::-1, ::-2],
        "one strided element": grid[1:2, 1],
        "broadcast": np.broadcast_to(grid[:, :1], (2, 4, 3)),
        "big-endian": grid.astype(">f4")[::2],
        "long double": grid.astype(np.clongdouble),
        "structured": records[::-1],
        "some fields": records[["point", "id"]],
        "no fields": np.zeros(3, []),
        "void": np.frombuffer(b"abcdef", "V3"),
        "object": read_only(np.array([None, "a", {"t": ramp(2)}], object)),
        "structured with objects": np.array([(1, "a")], [("n", "i4"), ("o", object)]),
        "datetime": np.array(["2024-02-29", "NaT"], "M8[ms]"),
        "timedelta": np.array([1, 2, 3], "m8[25s]")[::2],
        "bytes": np.array([b"a", b"bcd"]),
        "text": np.array(["a", "ünï\U0001f600"]),
        "with metadata": np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
        "masked": np.ma.masked_array(grid, grid % 5 == 0, fill_value=-1)[:, ::2],
        "masked nowhere": np.ma.masked_array(read_only(grid.copy())),
        "masked records": np.ma.masked_array(records, [(1, 0, (0, 1))] * 3),
        "masked empty": np.ma.masked_array(np.empty(0)),
        "matrix": np.matrix(grid).T,
        "recarray": records.view(np.recarray),
        "subclass": grid.view(Grid)[:, 1],
        "broadcast subclass": np.broadcast_to(grid[0].view(Grid), (2, 6), subok=True),
        "subclass with state": having(grid.view(WithUnit), unit="m"),
    }
    if hasattr(np.dtypes, "StringDType"):
        found["variable-width text"] = np.array(["a", "b" * 100], np.dtypes.StringDType())
    return found


def ml_arrays():
    import ml_dtypes  # which takes a second, so most ranks go without

    return {
        "bfloat16": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16).T,
        "float8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[::-1],
        "int4": np.arange(4).astype(ml_dtypes.int4),
    }


def everything():
    every_dtype = {dtype: Box(all_bytes(dtype)) for dtype in DTYPES}
    return {"tensors": tensors(), "arrays": arrays(), "dtypes": every_dtype}


def bits(tensor):
    """The elements' bytes in row-major order, read by numpy and not by the codec's code."""
    if tensor._is_zerotensor() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().clone()
    if not tensor.numel():
        return b""
    storage, size = tensor.untyped_storage(), tensor.element_size()
    memory = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        return memory
    strides = [step * size for step in tensor.stride()]
    return np.ndarray(
        tensor.shape, f"V{size}", memory, tensor.storage_offset() * size, strides
    ).tobytes()


def _describe_tensor(tensor):
    facts = [tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad]
    if tensor.is_nested:
        return *facts, [describe(part) for part in tensor.detach().unbind()]
    facts += [tuple(tensor.shape), describe(vars(tensor))]
    if tensor.is_meta or isinstance(tensor, Wrapper):
        return facts
    if tensor.is_mkldnn:
        return *facts, bits(tensor.to_dense())
    if tensor.is_sparse:
        return *facts, tensor.is_coalesced(), bits(tensor._indices()), bits(tensor._values())
    if tensor.layout != torch.strided:
        return *facts, bits(tensor.values()), bits(tensor.detach().to_dense())
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        facts += [tensor.q_scale(), tensor.q_zero_point()]
    elif tensor.is_quantized:
        facts += [tensor.q_per_channel_axis(), bits(tensor.dequantize())]
    return *facts, bits(tensor)


def _describe_array(array):
    facts = array.dtype, array.dtype.metadata or None, array.shape, getattr(array, "unit", None)
    if isinstance(array, np.ma.MaskedArray):
        return *facts, *map(describe, (array.data, array.mask, np.array(array.fill_value)))
    if array.dtype.names is not None:  # the bytes between fields mean nothing
        return *facts, [describe(np.asarray(array)[name]) for name in array.dtype.names]
    if array.dtype.hasobject or array.dtype.char in "gG":
        return *facts, describe(array.tolist())
    return *facts, array.tobytes()


def describe(thing):
    """Plain data that is equal if the types, dtypes, shapes, attributes and bits are."""
    kind = type(thing)
    if isinstance(thing, torch.Tensor):
        with no_notices():
            return kind, _describe_tensor(thing)
    if isinstance(thing, np.clongdouble):
        return kind, repr(thing)
    if isinstance(thing, np.ndarray | np.generic):
        return kind, _describe_array(np.asanyarray(thing))
    if isinstance(thing, dict):
        return kind, [(describe(key), describe(value)) for key, value in thing.items()]
    if isinstance(thing, list | tuple | collections.deque):
        return kind, [describe(item) for item in thing]
    if isinstance(thing, float | complex):
        return kind, struct.pack("dd", thing.real, thing.imag)
    return kind, describe(thing.content) if kind is Box else thing


def assert_same(actual, expected, where="the object"):
    if type(expected) is dict and type(actual) is dict and list(actual) == list(expected):
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    got, wanted = describe(actual), describe(expected)
    assert got == wanted, f"{where} is {got!r:.400}, not {wanted!r:.400}"
