import concurrent.futures
import time

import pytest
import torch

from safeproc import rng


def stream_of(seed, count):
    return torch.rand(count, generator=rng.generator(seed)).tolist()


def one(generator=None):
    return torch.rand(1, generator=generator).item()


def test_the_stream_is_lent_and_the_default_one_stands_still():
    stream, before = rng.generator(1), torch.get_rng_state()
    with rng.using(stream) as active:
        drawn = [torch.rand_like(torch.empty(1)).item(), one(active)]
    with pytest.raises(KeyError), rng.using(stream):
        drawn.append(one())
        raise KeyError
    assert [*drawn, one(stream)] == stream_of(1, 4)
    assert torch.equal(torch.get_rng_state(), before)


def test_dropout_follows_the_generator():
    def mask(seed):
        with rng.using(rng.generator(seed)):
            return torch.nn.functional.dropout(torch.ones(64)).tolist()

    assert mask(1) == mask(1) != mask(2)


def test_blocks_nest_even_with_the_same_generator():
    a, b = rng.generator(1), rng.generator(2)
    with rng.using(a) as active:
        from_a = [one()]
        with rng.using(b):
            from_b = [one()]
            with rng.using(a), rng.using(a):
                from_a.append(one())
            from_b.append(one())
        with rng.using(active):
            from_a.append(one())
    assert [*from_a, one(a)] == stream_of(1, 4)
    assert [*from_b, one(b)] == stream_of(2, 3)


def test_using_the_default_generator_advances_it():
    torch.manual_seed(0)
    with rng.using(rng.default_generator("cpu")):
        first = one()
    assert one() != first


def test_threads_take_turns():
    def work(seed):
        with rng.using(rng.generator(seed)):
            return [time.sleep(0.001) or one() for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [stream_of(seed, 5) for seed in range(4)]


def test_drawing_from_the_lent_generator_is_reported():
    stream = rng.generator(1)
    with pytest.raises(RuntimeError, match="used directly"), rng.using(stream):
        assert one() == one(stream)


def test_overlapping_blocks_are_reported_and_undone():
    def request(seed):
        with rng.using(rng.generator(seed)):
            yield one()

    before, first, second = torch.get_rng_state(), request(1), request(2)
    next(first), next(second)
    with pytest.raises(RuntimeError, match="overlapped"):
        next(first)
    assert list(second) == []
    assert torch.equal(torch.get_rng_state(), before)


def test_a_seed_is_not_a_generator():
    with pytest.raises(TypeError, match=r"rng.generator\(seed\) makes one"), rng.using(0):
        pass
