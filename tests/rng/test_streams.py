import hashlib
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from safeproc import rng
from safeproc.process._seeding import _expand
from safeproc.rng._streams import _entropy

from harness import run_script


def draw(generator):
    return torch.empty(3, dtype=torch.int32).random_(generator=generator).tolist()


# Users' runs are repeatable only while these stay as they are.
GOLDEN = [
    ((0,), 8570190641326951087, [1241108680, 1400731334, 330037673]),
    ((0, "request", 17), 3243197405055807415, [183972292, 1596083175, 1625216755]),
    ((2**64 - 1, "replica", 1), 6168045594047067466, [89580261, 1557142167, 757681273]),
    ((5, b"\xff", ("é", -1)), 3887168060775386109, [1016252946, 1992777387, 1647575972]),
]
GOLDEN_GLOBALS = (1128346844976028330, 0.4757953723495405, 0.711725488189004)


@pytest.mark.parametrize(("arguments", "seed", "numbers"), GOLDEN)
def test_streams_keep_their_golden_values(arguments, seed, numbers):
    stream = rng.generator(*arguments)
    assert (stream.initial_seed(), draw(stream)) == (seed, numbers)


def test_golden_values_hold_in_another_process(draw_all):
    rng.seed_all(7, "rank", 1)
    assert draw_all() == GOLDEN_GLOBALS
    source = """
        from safeproc import rng
        rng.seed_all(7, "rank", 1)
        import random, numpy, torch
        print((torch.randint(2**62, ()).item(), numpy.random.random(), random.random()))
        print(rng.generator(0, "request", 17).initial_seed())
    """
    printed = run_script(source, env={"PYTHONHASHSEED": "123"}).splitlines()
    assert printed == [str(GOLDEN_GLOBALS), str(GOLDEN[1][1])]


def test_the_whole_mersenne_state_is_set():
    entropy = _entropy(b"generator", 0, ())
    words = struct.unpack("<624I", hashlib.shake_256(b"mersenne:" + entropy).digest(2496))
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    ours = torch.empty(2000, dtype=torch.int32).random_(generator=rng.generator(0))
    assert ours.tolist() == (twister.random_raw(2000) % 2**31).tolist()


@pytest.mark.slow
def test_a_million_keys_do_not_collide():
    """A stream's 63-bit seed is all that a GPU gets, and is the narrowest part of a CPU stream."""

    def seed_of(number):
        entropy = _entropy(b"generator", number % 4, (number // 4,))
        return int.from_bytes(_expand(entropy, b"seed", 8), "little") >> 1

    seeds = np.fromiter(map(seed_of, range(1_000_000)), np.int64)
    assert seeds[999_999] == rng.generator(3, 249_999).initial_seed()
    assert np.diff(np.sort(seeds)).all()

    # Through manual_seed, some of these keys would have shared a stream.
    order = np.argsort(seeds % 2**32)
    twins = np.flatnonzero(np.diff(seeds[order] % 2**32) == 0)
    assert len(twins) > 50
    for pair in zip(order[twins].tolist(), order[twins + 1].tolist(), strict=True):
        assert len({str(draw(torch.Generator().manual_seed(int(seeds[n])))) for n in pair}) == 1
        assert len({str(draw(rng.generator(n % 4, n // 4))) for n in pair}) == 2


def test_neighbouring_streams_are_uncorrelated():
    rows = torch.stack([torch.randn(20_000, generator=rng.generator(0, i)) for i in range(16)])
    assert (torch.corrcoef(rows) - torch.eye(16)).abs().max() < 0.03
    assert (rows.std(1) - 1).abs().max() < 0.03


def test_keys_that_look_alike_differ():
    keys = [(), ("",), (b"",), (0,), ("0",), (b"0",), (-1,), (2**64 - 1,), (2**64,), ("\ud800",)]
    keys += [("ab", "c"), ("a", "bc"), (1, 2), (2, 1), (12,), ((1, 2), 3), (1, (2, 3)), (1, 2, 3)]
    assert len({rng.generator(0, *key).initial_seed() for key in keys}) == len(keys)


@given(st.integers(0, 2**64 - 1), st.text(), st.integers(0, 2**63 - 1))
def test_spellings_of_one_key_agree(seed, name, number):
    expected = draw(rng.generator(seed, name, number))
    assert draw(rng.generator(np.uint64(seed), np.str_(name), np.int64(number))) == expected
    assert draw(rng.generator(seed, (name, torch.tensor(number)), device=" CPU")) == expected


@pytest.mark.parametrize("part", [1.5, None, object(), {"a"}, torch.device("cpu")])
def test_a_key_with_no_stable_spelling_is_refused(part):
    with pytest.raises(TypeError, match="a key is made of"):
        rng.generator(0, "request", part)


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1, np.int64(3), np.uint64(2**63)])
def test_large_and_numpy_seeds_work_end_to_end(seed):
    rng.seed_all(seed)
    for stream in rng.generator(seed), torch.default_generator:
        torch.tensor([stream.initial_seed(), *rng.seed_and_offset(4, stream)], dtype=torch.int64)
    with pytest.raises((RuntimeError, ValueError), match="Overflow"):
        torch.tensor([2**63])


@pytest.mark.parametrize("call", [rng.generator, rng.seed_all])
@pytest.mark.parametrize(
    ("seed", "error"),
    [(-1, ValueError), (2**64, ValueError), *((s, TypeError) for s in (None, 1.0, "1", True))],
)
def test_a_bad_seed_fails_at_entry(call, seed, error):
    with pytest.raises(error, match="a seed must be"):
        call(seed)


def test_the_high_bits_of_a_seed_count(draw_all):
    seeds = 1, 1 + 2**32
    assert len({str(draw(torch.Generator().manual_seed(seed))) for seed in seeds}) == 1
    assert len({str(draw(rng.generator(seed))) for seed in seeds}) == 2
    assert len({n for seed in seeds for n in rng.seed_all(seed) or draw_all()}) == 6


def test_seed_all_works_in_place_and_apart_from_generator():
    held = rng.default_generator("cpu")
    rng.seed_all(1, "rank", 0)
    first = draw(held)
    torch.randn(1)  # leaves a cached normal sample, which seeding has to drop
    rng.seed_all(1, "rank", 0)
    assert draw(None) == first != draw(rng.generator(1, "rank", 0))
    assert len({rng.seed_all(1) or torch.randn(1).item() for _ in range(2)}) == 1


def test_seed_all_waits_for_cuda_to_start(fake_cuda):
    rng.seed_all(5)
    assert not fake_cuda.started
    assert rng.default_generator("cuda:1").initial_seed() == torch.initial_seed()


def test_a_child_of_a_cuda_parent_leaves_cuda_alone(fake_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    rng.seed_all(5)
    rng.restore(rng.snapshot())
    assert not fake_cuda.started
    assert not torch.cuda._lazy_seed_tracker.get_calls()


def test_tokens_do_not_depend_on_the_batch():
    probabilities = torch.full((50,), 0.02)

    def sample(batch, stream_for):
        streams = {request: stream_for(request) for request in batch}
        steps = [
            {r: torch.multinomial(probabilities, 1, generator=streams[r]).item() for r in batch}
            for _ in range(8)
        ]
        return [step[17] for step in steps]

    def own(request):
        return rng.generator(0, "request", request)

    def shared(_):
        return torch.manual_seed(0)

    assert sample([17], own) == sample([3, 17, 9], own)
    assert sample([17], shared) != sample([3, 17, 9], shared)
