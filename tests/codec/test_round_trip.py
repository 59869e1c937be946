"""What arrives is exact, writable and private, and only the covered bytes travel."""

import collections
import concurrent.futures
import copyreg
import gc
import pickle
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from codec import kinds, strategies
from codec.kinds import DTYPES, Box, all_bytes, assert_same, bits, describe, no_notices, ramp
from hypothesis import given, settings

from safeproc.codec import decode, encode
from safeproc.codec._pickling import dump, load

from harness import python, run_command, run_ranks, run_script

TENSORS, ARRAYS = kinds.tensors(), kinds.arrays() | kinds.ml_arrays()


def round_trip(obj):
    return decode([bytes(frame) for frame in encode(obj)])


def test_every_dtype_keeps_all_256_patterns_beside_the_pickle():
    assert len(DTYPES) > 40
    for dtype in DTYPES:
        box = Box(all_bytes(dtype))
        assert set(bits(box.content)) == set(range(256))
        head, *buffers = encode(box)
        assert buffers == [bits(box.content)] and bits(box.content) not in bytes(head), dtype
        assert_same(round_trip(box), box, str(dtype))
        assert round_trip(dtype) is dtype


def test_control_plain_pickle_fails_on_fp8():
    with no_notices(), pytest.raises(AttributeError):
        pickle.loads(pickle.dumps(Box(all_bytes(torch.float8_e4m3fn))))


def test_every_kind_of_tensor():
    assert_same({name: round_trip(tensor) for name, tensor in TENSORS.items()}, TENSORS)


def test_a_jagged_tensor():
    """Apart from the other kinds, since making one imports much of torch."""
    jagged = torch.nested.nested_tensor([ramp(2, 3), ramp(4, 3)], layout=torch.jagged)
    assert_same(round_trip(jagged), jagged)


def test_every_kind_of_array():
    results = {name: round_trip(array) for name, array in ARRAYS.items()}
    assert_same(results, ARRAYS)
    for name, array in results.items():
        assert array.flags.writeable and array.flags.aligned, name
        assert not np.shares_memory(array, ARRAYS[name]), name
        assert array.size < 2 or not array.itemsize or 0 not in array.strides, name


@settings(max_examples=300)
@given(strategies.tensors())
def test_any_strides_arrive_dense_and_writable(tensor):
    before = bits(tensor)
    result = round_trip(tensor)
    assert_same(result, tensor)
    assert result.is_leaf and result.untyped_storage().nbytes() == len(before)
    result.untyped_storage().fill_(0xA5)
    assert bits(tensor) == before


@settings(max_examples=150)
@given(strategies.objects)
def test_nested_objects(obj):
    assert_same(round_trip(obj), obj)


def test_the_order_in_memory_is_kept():
    for name in ("transposed", "channels last", "parameter", "meta"):
        assert round_trip(TENSORS[name]).stride() == TENSORS[name].stride()
    assert round_trip(ARRAYS["fortran"]).strides == ARRAYS["fortran"].strides


def test_results_take_part_in_autograd():
    for name in ("requires grad", "not a leaf", "parameter", "inference"):
        tensor = round_trip(TENSORS[name]).requires_grad_()
        (tensor * tensor).sum().backward()
        assert torch.equal(tensor.grad, 2 * tensor)


def test_shared_references_and_cycles():
    tensor, array, parameter = ramp(3), np.arange(3), torch.nn.Parameter(ramp(2))
    parameter.owner = cycle = [tensor, Box(tensor), array, array, parameter]
    cycle.append(cycle)
    assert len(encode(cycle)) == 4
    result = round_trip(cycle)
    assert result[0] is result[1].content and result[2] is result[3]
    assert result[4].owner is result is result[5]


def test_a_module_keeps_tied_weights_and_still_runs():
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model[2].weight = model[0].weight
    copy = round_trip(model)
    assert copy[2].weight is copy[0].weight
    assert torch.equal(copy(ramp(4, 3)), model(ramp(4, 3)))
    assert round_trip(model.state_dict())._metadata == model.state_dict()._metadata


def test_other_things_of_torch_and_numpy():
    things = [torch.Size([1]), torch.device("cpu"), torch.sparse_csr, torch.channels_last]
    things += [np.uint64(2**64 - 1), np.str_("a"), ARRAYS["structured"][0], np.dtype(">f2")]
    things += [collections.deque([ramp(2)]), np.datetime64("2024")]
    assert_same(round_trip(things), things)
    assert round_trip(np.ma.masked) is np.ma.masked
    assert round_trip(ramp(2).untyped_storage()).tolist() == ramp(2).untyped_storage().tolist()
    assert type(round_trip(torch.nn.UninitializedParameter())) is torch.nn.UninitializedParameter


def test_a_registered_reducer_wins_as_in_pickle(monkeypatch):
    for kind in (kinds.Tagged, kinds.Grid):
        monkeypatch.setitem(copyreg.dispatch_table, kind, lambda _: (str, ("replaced",)))
    assert round_trip([TENSORS["subclass"], ARRAYS["subclass"]]) == ["replaced"] * 2


def test_only_the_covered_bytes_travel():
    large = ramp(300, 300)
    with no_notices():
        quantized = torch.quantize_per_tensor(large, 1.0, 0, torch.qint32)
        nested = torch.nested.nested_tensor([large[:2], large[:3]])
        views = [
            (large[5, 7:8], 4),
            (large[:, 0], 1200),
            (large[0, :2].expand(1000, 2), 8),
            (torch.nn.Parameter(large[0, :2]), 8),
            (large[0, :2].as_subclass(kinds.Tagged), 8),
            (kinds.Wrapper(large[0, :2]), 8),
            (torch.Tensor._make_subclass(kinds.Intercepting, large[0, :2]), 8),
            (quantized[0, :2], 8),
            (nested.chunk(300, -1)[0], 20),
            (large.numpy()[::-1, 0], 1200),
            (np.broadcast_to(large.numpy()[0, :2], (1000, 2)), 8),
            (np.ma.masked_array(large.numpy(), large.numpy() > 5)[0, :2], 10),
        ]
    for number, (view, covered) in enumerate(views):
        head, *buffers = encode(view)
        assert len(head) < 1000 and sum(map(len, buffers)) == covered, number
    assert len(pickle.dumps(large[5, 7:8])) > large.nbytes  # the control


def test_the_receiver_picks_the_device():
    generator = torch.Generator().manual_seed(3)
    lacking = ("quantized", "nested")  # torch has none of these on the meta device
    sent = {name: tensor for name, tensor in TENSORS.items() if not name.startswith(lacking)}
    frames = [bytearray(frame) for frame in dump((sent, np.arange(2), generator))]
    tensors, array, stream = load(frames, torch.device("meta"))
    for name, tensor in tensors.items():
        assert tensor.is_meta and type(tensor) is type(sent[name]), name
        assert (tensor.dtype, tensor.shape) == (sent[name].dtype, sent[name].shape), name
    assert array.tolist() == [0, 1]
    assert torch.equal(torch.rand(3, generator=stream), torch.rand(3, generator=generator))


def test_defaults_of_the_process_change_nothing():
    with torch.device("meta"):
        results = round_trip(TENSORS)
    assert_same(results, TENSORS)


def test_a_fresh_process_decodes_and_writes_with_no_warning():
    """torch gives some warnings only once."""
    frames = [bytes(frame) for frame in encode(kinds.everything())]

    def work(rank, store):
        result = decode(frames)
        result["tensors"]["expanded"].add_(1)
        result["arrays"]["read-only"][0] = 7
        return result["tensors"]["expanded"].tolist(), result["arrays"]["read-only"][0]

    assert run_ranks(work, 1, init=False) == [([[2, 3, 4, 5]] * 3, 7)]


def test_frames_keep_their_memory_alive_and_results_do_not_share_it():
    frames = encode([torch.full((50_000,), 7.0), ramp(300, 300).T[::2], np.full(50_000, 7)])
    gc.collect()
    torch.zeros(50_000), np.zeros(50_000)
    assert all(frame.readonly for frame in frames)
    copies = [bytearray(frame) for frame in frames]
    result = decode(copies)
    for copy in copies:
        copy[:] = bytes(len(copy))
    assert_same(result, [torch.full((50_000,), 7.0), ramp(300, 300).T[::2], np.full(50_000, 7)])


def test_frames_can_be_collected_in_a_cycle():
    """CPython crashes on a cycle with a memoryview that another object has a buffer of."""

    def work(rank, store):
        for _ in range(3):
            cycle = [dump([ramp(3), ramp(2, 2).T, np.ones(2), pickle.PickleBuffer(bytearray(2))])]
            cycle += [encode(ramp(3)), cycle]
            del cycle
            assert gc.collect()
        return "alive"

    assert run_ranks(work, 1, init=False) == ["alive"]


def test_a_collection_may_start_when_what_a_reducer_made_ends():
    source = """
        import gc, io, pickle

        class Collects:
            def __del__(self):
                gc.collect()

        class Reduced:
            def __reduce__(self):
                return list, ([Collects() for _ in range(3)],)

        {}
    """
    checked = {"PYTHONMALLOC": "debug"}  # so that a use after free always crashes
    guarded = "from safeproc.codec import encode; encode(Reduced()); print('alive')"
    assert run_script(source.format(guarded), env=checked) == "alive\n"
    if sys.version_info[:3] == (3, 11, 7):  # as in 3.12.1 and 3.13.0; other releases may be mended
        bare = "pickler = pickle.Pickler(io.BytesIO()); pickler.dump(Reduced()); pickler.memo = {}"
        crashed = run_command(python(source.format(bare)), env=checked, check=False)
        assert crashed.returncode == -signal.SIGSEGV


def test_the_buffers_of_other_libraries_keep_their_places():
    sent = [ramp(2), pickle.PickleBuffer(bytearray(b"ab")), np.ones(2), pickle.PickleBuffer(b"")]
    result = round_trip(sent)
    assert_same(result[::2], sent[::2])
    assert result[1::2] == [b"ab", b""]


def test_encoding_leaves_the_source_as_it_was_and_keeps_nothing():
    tensor = ramp(4).clone()
    references = sys.getrefcount(tensor)
    encode([tensor])
    assert sys.getrefcount(tensor) == references
    assert tensor.resize_(100).numel() == 100


def test_a_failure_does_not_spoil_the_next_object():
    with pytest.raises(TypeError, match="lock"):
        encode([ramp(3), threading.Lock()])
    assert_same(round_trip([ramp(2)]), [ramp(2)])


class EncodesWhenPickled:
    def __reduce__(self):
        return decode, ([bytes(frame) for frame in encode(ramp(2))],)


def test_it_can_be_called_from_within_and_from_many_threads():
    assert_same(round_trip([ramp(3), EncodesWhenPickled(), ramp(4)]), [ramp(3), ramp(2), ramp(4)])
    sent = [[ramp(n + 1), TENSORS["csr"]] for n in range(300)]
    filters = list(warnings.filters)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(round_trip, sent))
    assert warnings.filters == filters
    assert describe(results) == describe(sent)


def test_frames_may_be_any_buffers():
    head, data = encode(ramp(2, 3))
    spread = np.repeat(np.frombuffer(data, np.uint8), 2)[::2]
    for frame in (np.frombuffer(data, np.float32).reshape(2, 3), spread):
        assert_same(decode(iter([np.frombuffer(head, np.int8), frame])), ramp(2, 3))
    with pytest.raises(TypeError, match="list of frames"):
        decode(bytes(head))
