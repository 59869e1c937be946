import concurrent.futures
import types

import numpy as np
import pytest
import torch

from safeproc import rng


@pytest.mark.parametrize("device", ["cpu", " CPU ", "cpu:0", torch.device("cpu")])
def test_the_default_generator_is_torchs_own(device):
    assert rng.default_generator(device) is torch.default_generator


def test_a_device_with_no_index_is_looked_up_at_each_call(fake_cuda):
    for fake_cuda.current in (0, 1):
        for device in ("cuda", "CUDA", torch.device("cuda"), fake_cuda.current):
            assert rng.default_generator(device) is torch.cuda.default_generators[fake_cuda.current]


def test_any_backend_with_generators_is_served(monkeypatch):
    streams = torch.Generator(), torch.Generator()
    module = types.SimpleNamespace(device_count=lambda: 2, current_device=lambda: 1)
    monkeypatch.setattr(torch, "xpu", module)
    with pytest.raises(ValueError, match="does not expose"):
        rng.default_generator("xpu")
    module.default_generators = streams
    assert rng.default_generator("xpu") is streams[1]


@pytest.mark.parametrize("device", ["cuda:2", 2, -1, "cuda:256", "xpu", "gpu", 1.0, None])
def test_a_wrong_device_says_what_is_there(fake_cuda, device):
    with pytest.raises(ValueError, match=r"Devices here: cpu, cuda:0, cuda:1$"):
        rng.default_generator(device)
    assert not fake_cuda.started


def test_meta_has_no_generator():
    with pytest.raises(ValueError, match="meta device has no generator"):
        rng.default_generator("meta")


@pytest.mark.parametrize("default_device", ["cpu", "meta"])
def test_cpu_seeds_differ_and_replay(default_device):
    def reserve_twice():
        torch.manual_seed(1)
        return [rng.seed_and_offset(8, device="cpu") for _ in range(2)]

    with torch.device(default_device), torch.inference_mode():
        first, second = reserve_twice()
        rng.restore(rng.snapshot())
        assert rng.seed_and_offset(8, rng.generator(0)) == rng.seed_and_offset(8, rng.generator(0))
    assert [first, second] == reserve_twice()
    assert first[0] != second[0]
    assert first[1] == second[1] == 0
    assert type(first[0]) is int


def test_ranges_start_before_the_increment_and_do_not_overlap(fake_cuda):
    for _ in range(2):
        torch.manual_seed(2**64 - 1)
        with torch.device("meta"):
            ranges = [rng.seed_and_offset(n, device="cuda") for n in (1, 4, np.int64(5), 0, 2)]
        assert ranges == [(2**64 - 1, offset) for offset in (0, 4, 8, 16, 16)]
        assert [stream.get_offset() for stream in torch.cuda.default_generators] == [20, 0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_threads_never_get_the_same_range(fake_cuda, device):
    stream = rng.default_generator(device)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda _: [rng.seed_and_offset(4, stream) for _ in range(200)], range(4))
    assert len({pair for batch in batches for pair in batch}) == 800


def test_wrong_arguments_reserve_nothing(fake_cuda):
    stream = rng.default_generator("cuda:1")
    for arguments, error, text in [
        ((4,), ValueError, "give a generator, or a device"),
        ((4, stream, "cuda:0"), ValueError, "generator is on cuda:1, but the device is cuda:0"),
        ((4, stream, "cuda"), ValueError, "generator is on cuda:1"),
        ((4, torch.Generator(), "cuda"), ValueError, "generator is on cpu"),
        ((-4, stream), ValueError, "cannot be -4"),
        ((4.0, stream), TypeError, "integer"),
        ((4, "cuda"), TypeError, "expected a torch.Generator"),
        ((4, np.random.default_rng()), TypeError, "not numpy"),
    ]:
        with pytest.raises(error, match=text):
            rng.seed_and_offset(*arguments)
    assert rng.seed_and_offset(4, stream, 1) == (0, 0)


def test_integers_are_refused_under_capture(fake_cuda):
    fake_cuda.capturing = True
    with pytest.raises(RuntimeError, match="seed_and_offset_tensors"):
        rng.seed_and_offset(4, device="cuda")
    assert rng.default_generator("cuda").get_offset() == 0


def test_tensors_keep_their_addresses_and_get_new_values():
    def three_seeds():
        torch.manual_seed(0)
        with torch.device("meta"):
            held = rng.seed_and_offset_tensors(device="cpu")
        addresses, seeds = [tensor.data_ptr() for tensor in held], [held[0].item()]
        for _ in range(2):
            again = rng.seed_and_offset_tensors(device="cpu", out=held)
            assert [tensor.data_ptr() for tensor in again] == addresses
            assert held[1].item() == 0
            seeds.append(held[0].item())
        return seeds

    assert len(set(three_seeds() + three_seeds())) == 3


def test_out_must_be_int64():
    with pytest.raises(ValueError, match="two int64 tensors"):
        rng.seed_and_offset_tensors(device="cpu", out=(torch.zeros(1), torch.zeros(1)))
