import math
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from safeproc.tensors import read_cache, write_cache
from safeproc.tensors._indexing import leaves_last_axis, without_mask

from harness import in_child

E4M3, FP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
FP8 = sorted((d for n, d in vars(torch).items() if n.startswith("float8_")), key=str)
SIGNED = [form for form in FP8 if torch.finfo(form).min < 0]
MASK = torch.tensor([False, True, False, True])
ROWS_1_AND_3 = [slice(1, None, 2), torch.tensor([1, 3]), MASK, [1, 3], MASK.numpy(), (MASK, ...)]


def new_cache(form, as_bytes=False, shape=(4, 8), device="cpu"):
    """A cache of zero bytes, and the keywords that declare its format."""
    raw = torch.zeros(*shape[:-1], shape[-1] * form.itemsize, dtype=torch.uint8, device=device)
    return (raw, {"dtype": form}) if as_bytes else (raw.view(form), {})


def twin(form):
    return getattr(ml_dtypes, str(form).removeprefix("torch.").removesuffix("_x2"))


def rounded(numbers, form):
    """What ml_dtypes makes of float32 numbers, once they are clamped."""
    limits = ml_dtypes.finfo(twin(form))
    clamped = np.clip(numbers, float(limits.min), float(limits.max), dtype=np.float32)
    return clamped.astype(twin(form)).astype(np.float32)


def test_the_plain_writes_fail():
    cache, _ = new_cache(E4M3)
    values = torch.full((1, 8), 1.5).to(E4M3)
    for target, source in (cache, values.view(torch.uint8)), (cache.view(torch.uint8), values):
        with pytest.raises(RuntimeError, match="Index put requires the source and destination"):
            target[torch.tensor([0])] = source
    cache[:1] = values.view(torch.uint8)  # by slice it is worse: no error
    assert cache[0, 0].item() == 60
    assert torch.tensor(1e6).to(torch.float8_e4m3fnuz).isnan()


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("form", [*FP8, FP4, torch.bfloat16, torch.float16])
def test_numbers_read_back_through_every_index(form, as_bytes):
    number = 1.5 if form in (*SIGNED, FP4) else 2.0
    for index in ROWS_1_AND_3:
        cache, declared = new_cache(form, as_bytes)
        values = torch.full((2, 16 if form == FP4 else 8), number, dtype=torch.bfloat16)
        write_cache(cache, index, values.requires_grad_(), **declared)
        back = read_cache(cache, index, **declared)
        assert (back.dtype, back.tolist()) == (torch.float32, values.tolist())
        assert not cache.view(torch.uint8)[::2].any()
        assert not cache.requires_grad


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("form", [*FP8, FP4])
def test_bytes_keep_their_bits(form, as_bytes):
    every_byte = torch.arange(256, dtype=torch.uint8).view(2, 128)
    for index in ROWS_1_AND_3:
        for values in every_byte, every_byte.view(form), every_byte.numpy():
            cache, declared = new_cache(form, as_bytes, (4, 128))
            write_cache(cache, index, values, **declared)
            assert torch.equal(cache.view(torch.uint8)[1::2], every_byte)
    if form != FP4:
        expected = every_byte.numpy().view(twin(form)).astype(np.float32)
        np.testing.assert_array_equal(read_cache(cache, MASK, **declared), expected)


def test_lone_broadcast_and_transposed_bytes_keep_their_bits():
    square = torch.arange(128 * 128).byte().view(128, 128)
    everything, columns = torch.ones(128, dtype=torch.bool), (slice(None), torch.arange(128))
    for values in square.T, square[1], square[1, 127], square[1, 127:], square[:, 127:]:
        for index in everything, columns, ..., slice(None):
            cache, _ = new_cache(torch.float8_e5m2, shape=(128, 128))
            write_cache(cache, index, values)
            assert torch.equal(cache.view(torch.uint8), values.expand(128, 128))


@pytest.mark.parametrize("scale", [None, 0.37, torch.tensor([3])])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("form", [*FP8, FP4])
def test_rounding_agrees_with_ml_dtypes(form, source, scale):
    """Every 16-bit number, which takes in every tie; for float32, their neighbours."""
    values = (
        torch.arange(-(2**15), 2**15)
        .short()
        .view(torch.half if source == torch.half else torch.bfloat16)
    )
    values = values[~values.isnan()]
    if source == torch.float32:
        values = torch.cat([values.float().nextafter(torch.tensor(end)) for end in (-1e38, 1e38)])
    if form not in (*SIGNED, FP4):
        values = values[values.abs() > 2.0**-120]  # torch and ml_dtypes differ on e8m0's least step
    values = values[: len(values) // 2 * 2]
    cache, _ = new_cache(form, shape=(len(values) // (2 if form == FP4 else 1),))
    write_cache(cache, ..., values, scale=scale)
    factor = np.float32(1 if scale is None else float(scale))
    with np.errstate(over="ignore"):
        expected = rounded(values.float().numpy() / factor, form) * factor
    np.testing.assert_array_equal(read_cache(cache, ..., scale=scale), expected)


@pytest.mark.parametrize("scale", [None, 1.0])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("form", [*SIGNED, torch.float16])
def test_large_values_clamp_and_nan_stays(form, source, scale):
    values = torch.tensor([1e6, -1e6, math.inf, math.nan], dtype=source)
    before, limit = values.clone(), torch.finfo(form).max
    cache, _ = new_cache(form, shape=(4,))
    write_cache(cache, slice(None), values, scale=scale)
    np.testing.assert_array_equal(read_cache(cache, ...), [limit, -limit, limit, math.nan])
    assert torch.equal(values.view(torch.uint8), before.view(torch.uint8))


def test_another_float_format_is_converted_as_numbers():
    for form, source in (torch.float8_e4m3fnuz, E4M3), (torch.half, torch.bfloat16), (FP4, E4M3):
        cache, declared = new_cache(form, as_bytes=True)
        write_cache(cache, 0, torch.tensor(1.5).to(source), **declared)
        assert set(read_cache(cache, 0, **declared).tolist()) == {1.5}
    wide, _ = new_cache(torch.float32, shape=(16,))
    write_cache(wide, ..., cache[0].view(FP4))
    assert set(wide.tolist()) == {1.5}


def test_a_read_is_a_copy_and_a_wider_cache_keeps_infinity():
    cache = torch.zeros(2, 2)
    write_cache(cache, 0, torch.tensor(-math.inf).bfloat16())
    read_cache(cache, 1).add_(1)
    assert cache.tolist() == [[-math.inf] * 2, [0, 0]]


def test_a_paged_and_strided_cache_with_a_scale_for_each_head():
    storage, declared = new_cache(E4M3, True, (3, 2, 4, 2, 8))  # block, k or v, slot, head, dim
    keys, index = storage[:, 0], (torch.tensor([2, 0]), torch.tensor([1, 3]))
    scale = torch.tensor([[0.5], [1024.0]])
    values = torch.arange(8.0).expand(2, 2, 8) * scale
    write_cache(keys, index, values, scale=scale, **declared)
    assert torch.equal(read_cache(keys, index, scale=scale, **declared), values)
    assert not storage[:, 1].any()


@pytest.mark.parametrize("form", [E4M3, FP4])
def test_block_scales_of_the_callers_choice(form):
    cache, _ = new_cache(form, shape=(2, 32 if form == FP4 else 64))
    scale = torch.tensor([[0.25, 4096.0]]).to(torch.float8_e8m0fnu)
    values = torch.tensor([[0.75] * 32 + [-6144.0] * 32])
    write_cache(cache, [1], values, scale=scale)
    assert read_cache(cache, [1]).tolist() == [[3] * 32 + [-1.5] * 32]
    assert torch.equal(read_cache(cache, [1], scale=scale), values)


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("index", ROWS_1_AND_3)
def test_nvfp4_agrees_with_ml_dtypes(index, as_bytes):
    cache, declared = new_cache(FP4, as_bytes, (4, 3, 32))
    scales, _ = new_cache(E4M3, shape=(4, 3, 4))
    values = torch.randn(2, 3, 4, 16, generator=torch.Generator().manual_seed(0))
    values *= torch.tensor([0.0, 1e-6, 1.0, 1e5])[:, None]  # empty, underflow, usual, overflow
    options = {"scale": 0.05, "block_scales": scales, **declared}
    write_cache(cache, index, values.flatten(-2), **options)

    blocks = values.numpy() / np.float32(0.05)
    steps = rounded(np.abs(blocks).max(-1, keepdims=True) / 6, E4M3)
    codes = rounded(blocks / np.where(steps == 0, np.inf, steps), FP4)
    np.testing.assert_array_equal(read_cache(scales, index), steps[..., 0])
    np.testing.assert_array_equal(read_cache(cache, index, **declared), codes.reshape(2, 3, 64))
    back = read_cache(cache, index, **options).view(values.shape)
    np.testing.assert_array_equal(back, codes * steps * np.float32(0.05))
    assert (back - values)[:, :, 2].norm() < 0.15 * values[:, :, 2].norm()
    assert not cache.view(torch.uint8)[::2].any() and not scales.view(torch.uint8)[::2].any()


def test_nan_in_fp4():
    (cache, _), (scales, _) = new_cache(FP4, shape=(16,)), new_cache(E4M3, shape=(2,))
    values = torch.tensor([math.nan] + [6.0] * 31)
    write_cache(cache, ..., values)
    assert read_cache(cache, ...).tolist() == [0] + [6] * 31
    write_cache(cache, ..., values, block_scales=scales)
    back = read_cache(cache, ..., block_scales=scales)
    np.testing.assert_array_equal(back, [math.nan] * 16 + [6] * 16)


@pytest.mark.parametrize("form", [E4M3, FP4, torch.float64])
def test_python_numbers_fill(form):
    cache, _ = new_cache(form)
    write_cache(cache, MASK, 3)
    write_cache(cache, 0, -0.5)
    assert [set(row) for row in read_cache(cache, ...).tolist()] == [{-0.5}, {3}, {0}, {3}]


ONES, BYTES = torch.ones(8), torch.ones(8, dtype=torch.uint8)
SCALES = torch.zeros(4, 1).to(E4M3)


@pytest.mark.parametrize(
    ("storage", "values", "options", "text"),
    [
        (torch.uint8, ONES, {}, "does not say what its bytes mean"),
        (torch.uint8, BYTES, {}, "does not say"),
        (torch.uint8, ONES.to(E4M3), {}, "does not say"),
        (torch.uint8, ONES, {"dtype": torch.uint8}, "does not say"),
        (torch.int8, ONES, {"dtype": E4M3}, "floating point or uint8"),
        (E4M3, ONES, {"dtype": torch.float8_e4m3fnuz}, "but dtype says"),
        (E4M3, ONES.char(), {}, "numbers or bytes"),
        (E4M3, [1] * 8, {}, "numbers or bytes"),
        (torch.bfloat16, BYTES, {}, "numbers or bytes"),
        (E4M3, BYTES, {"scale": 2.0}, "already quantised"),
        (E4M3, ONES.to(E4M3), {"scale": 2.0}, "already quantised"),
        *((E4M3, ONES, {"scale": s}, "positive and finite") for s in (0, -1.0, math.nan, math.inf)),
        (E4M3, ONES, {"scale": BYTES}, "scale could hold numbers or bytes"),
        (E4M3, ONES, {"scale": torch.ones(3)}, "neither broadcasts"),
        (E4M3, ONES[None], {"scale": torch.ones(2)}, "neither broadcasts"),
        (FP4, ONES, {}, "takes 16, not 8"),
        (FP4, ONES[:2], {}, "takes 16, not 2"),
        (E4M3, ONES, {"block_scales": SCALES}, "belongs to an fp4 cache"),
        (FP4, BYTES, {"block_scales": SCALES}, "already quantised"),
        (FP4, 1.0, {"block_scales": SCALES.view(torch.uint8)}, "must be a float8_e4m3fn"),
        (FP4, 1.0, {"block_scales": SCALES[:2]}, "does not split"),
        (FP4, 1.0, {"block_scales": SCALES.to("meta")}, "is on meta"),
    ],
)
def test_an_ambiguous_write_is_refused_with_the_cache_unchanged(storage, values, options, text):
    cache, _ = new_cache(storage)
    with pytest.raises((TypeError, ValueError), match=text):
        write_cache(cache, 0, values, **options)
    assert not cache.view(torch.uint8).any()


def test_reads_are_refused_alike():
    with pytest.raises(ValueError, match="does not say"):
        read_cache(BYTES, 0)
    with pytest.raises(ValueError, match="whole rows"):
        read_cache(new_cache(FP4)[0], (0, slice(0, 4)), block_scales=SCALES)


def test_which_indices_leave_the_last_axis():
    cube = torch.arange(4).expand(4, 4, 4)
    whole, square = slice(None), torch.ones(4, 4, dtype=torch.bool)
    for index in [
        *(0, ..., (), None, MASK, square, square.numpy(), [0, 1], (0, 1), (0, ...), (0, 1, whole)),
        *((..., whole), (..., 0), (..., None), (0, 1, 2), (square, 0), cube > 1, (0, 1, 2, ...)),
        *((0, 1, slice(2)), (0, 1, whole, ...), (0, None, 1), (..., 1, whole), (0, 1, whole, None)),
    ]:
        picked = cube[index]
        kept = picked.shape[-1:] == (4,) and bool((picked == torch.arange(4)).all())
        assert leaves_last_axis(index, 3) == kept, index


def test_a_mask_becomes_the_same_positions():
    cache, mask = (
        torch.rand(3, 4, 2),
        torch.rand(3, 4, generator=torch.Generator().manual_seed(0)) > 0.5,
    )
    rows = cache[mask]
    positions = without_mask(mask, cache, rows)
    assert isinstance(positions, tuple)
    assert torch.equal(cache[positions], rows)
    assert without_mask(mask, cache, rows[:1]) is without_mask(mask, cache, rows[0]) is mask
    with pytest.raises(RuntimeError, match="one row for each value"):
        without_mask(mask, cache, rows[1:])


def every_kind_of_write(device):
    """Gives a function, so that making the operands is not counted."""
    slots, mask = torch.tensor([1, 3], device=device), MASK.to(device)
    values, scale = torch.ones(2, 16, device=device), torch.ones(1, device=device)
    raw = values.to(E4M3).view(torch.uint8)
    fp8, fp4, scales = (
        new_cache(form, shape=(4, width), device=device)[0]
        for form, width in [(E4M3, 16), (FP4, 8), (E4M3, 1)]
    )

    def run():
        for index in slice(0, 2), slots, mask:
            write_cache(fp8, index, raw)
            write_cache(fp8, index, values, scale=scale)
            write_cache(fp4, index, values, scale=torch.tensor(2.0))
            write_cache(fp4, index, values, scale=0.5, block_scales=scales)
        write_cache(fp8, slots, 0)
        return read_cache(fp4, slots, scale=0.5, block_scales=scales)

    return run


def test_no_value_is_read_on_the_host():
    """A meta tensor has no values, so item(), bool() and nonzero() raise."""

    class NoMasks(TorchFunctionMode):  # on a GPU, torch would count them on the host
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.__setitem__:
                assert getattr(args[1], "dtype", None) != torch.bool
            return func(*args, **kwargs or {})

    run = every_kind_of_write("meta")
    with NoMasks():
        assert run().shape == (2, 16)


@pytest.mark.gpu
@in_child
def test_no_write_waits_for_the_gpu():
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    run = every_kind_of_write("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result.cpu(), every_kind_of_write("cpu")())
