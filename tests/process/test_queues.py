"""Tensors in the arguments, queues and pipes of `get_context`."""

import multiprocessing
import pickle
import queue
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from codec.kinds import UNQUANTIZED, all_bytes, assert_same

import safeproc

from harness import run_ranks
from probes import NeedsKeywords


@pytest.fixture(params=["fork", "template"])
def context(request):
    return safeproc.get_context(request.param)


def run(context, target, *args):
    (child := context.Process(target=target, args=args)).start()
    child.join(30)
    assert child.exitcode == 0
    child.close()


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "JoinableQueue", "Pipe"])
def test_they_arrive_exact_after_their_sender_has_ended(context, kind):
    made = getattr(context, kind)()
    put, get = (made[0].send, made[1].recv) if kind == "Pipe" else (made.put, made.get)
    shared = torch.zeros(4, 2).share_memory_()
    sent = {
        "dtypes": [all_bytes(dtype)[:32:3] for dtype in UNQUANTIZED],
        "large": [torch.arange(1 << 20), torch.arange(5000.0)],
        "lazy": torch.tensor([1 + 2j]).conj(),
    }

    def produce():
        for _ in range(3):
            put((sent, shared[:, 1], torch.ones(2).share_memory_()))

    run(context, produce)
    for count in range(3):
        got, column, theirs = get()
        assert_same(got, sent)
        assert not got["large"][0].is_shared() and theirs.tolist() == [1, 1]
        column += 1
        assert shared.tolist() == [[0, count + 1]] * 4


def test_torchs_own_way_needs_the_sender_alive():
    context, plain = safeproc.get_context("template"), multiprocessing.get_context("spawn").Queue()
    run(context, lambda: plain.put(torch.arange(4)))
    with pytest.raises((OSError, EOFError)):
        plain.get(timeout=10)


def test_a_plain_tensor_stays_its_senders_own(context):
    tensor, items = torch.zeros(2), context.SimpleQueue()
    run(context, lambda given: given.add_(1), tensor)
    items.put(tensor)
    items.get().add_(1)
    assert tensor.tolist() == [0, 0] and not tensor.is_shared()


@pytest.mark.parametrize("shared", [True, False])
def test_a_mapped_file_is_shared_only_if_it_was(shared, tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    mapped = torch.from_file(str(tmp_path / "data"), shared, 2)
    run(safeproc.get_context("template"), lambda given: given.add_(1), mapped)
    assert mapped.tolist() == [shared] * 2


def test_a_queue_holds_as_many_small_items_as_a_pipe_does(context):
    items = context.Queue()
    run(context, lambda: [items.put(number) for number in range(700)])
    assert [items.get() for _ in range(700)] == [*range(700)]
    with pytest.raises(queue.Empty):
        items.get_nowait()


def test_an_executors_dtypes_and_exceptions():
    def work(*_):
        sent = [all_bytes(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16, torch.bfloat16)]
        with ProcessPoolExecutor(1, safeproc.get_context()) as executor:
            assert_same(executor.submit(list, sent).result(), sent)
            return executor.submit(NeedsKeywords.throw).exception().status

    assert run_ranks(work, 1, init=False) == [404]


def test_bytes_that_are_loaded_too_late_never_get_another_messages_tensor():
    reader, writer = safeproc.get_context().Pipe()
    with reader, writer:
        for value in (1, 0):
            writer.send(torch.full([2000], value))
        first, second = reader.recv_bytes(), reader.recv_bytes()
        with pytest.raises(pickle.UnpicklingError, match="before receiving again"):
            pickle.loads(first)
        assert not pickle.loads(second).any()
