import io
import pathlib
import random

import numpy as np
import pytest
import torch

from safeproc import rng

# Written by the first release; its CUDA part is synthetic. Later ones must open it.
SAMPLE = pathlib.Path(__file__).with_name("snapshot_v1.pt")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def offsets():
    return [rng.default_generator(index).get_offset() for index in (0, 1)]


def test_restore_replays_every_stream(draw_all):
    def normals():  # each library makes these in pairs, and keeps the second
        return torch.randn(1).item(), np.random.normal(), random.gauss(0, 1)

    normals()
    state = rng.snapshot()
    expected = normals(), draw_all()
    for copy in (state, state, through_a_file(state)):
        rng.restore(copy)
        assert (normals(), draw_all()) == expected


def test_numpys_own_state_does_not_load_with_weights_only():
    with pytest.raises(Exception, match="Weights only load failed"):
        through_a_file(np.random.get_state())


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
def test_another_numpy_bit_generator(kind, draw_all):
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(1))
    try:
        state = through_a_file(rng.snapshot())
        expected = draw_all()
        rng.restore(state)
        assert draw_all() == expected
    finally:
        np.random.set_bit_generator(original)


def test_the_stored_sample_opens(draw_all):
    rng.restore(torch.load(SAMPLE, weights_only=True))
    assert draw_all() == (2195976199378594109, 0.929184353373243, 0.025553150969195526)


def test_the_stored_sample_reaches_a_device(fake_cuda):
    rng.restore(torch.load(SAMPLE, weights_only=True))
    assert rng.seed_and_offset(4, device="cuda") == (2**63 + 5, 40)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"version": 2}, "version 2"),
        ({"torch": torch.zeros(3, dtype=torch.uint8)}, "damaged"),
        ({"numpy": {}}, "damaged"),
        ({"random": (3, (1, 2), None)}, "damaged"),
        ({"accelerator": {"kind": "cuda", "current": 1, "states": [], "used": []}}, "damaged"),
        (
            {"accelerator": {"kind": "cuda", "current": 0, "states": [torch.ones(3)], "used": []}},
            "damaged",
        ),
    ],
)
def test_a_bad_snapshot_changes_nothing(change, text, draw_all):
    bad = rng.snapshot() | change
    rng.seed_all(1)
    expected = draw_all()
    rng.seed_all(1)
    with pytest.raises(ValueError, match=text):
        rng.restore(bad)
    assert draw_all() == expected


@pytest.mark.parametrize("state", [None, "rng.pt", {"model": 1}, torch.get_rng_state()])
def test_something_else_is_refused(state):
    with pytest.raises(ValueError, match=r"what rng.snapshot\(\) returned"):
        rng.restore(state)


def test_the_current_devices_stream_moves_to_the_new_current_device(fake_cuda):
    rng.seed_and_offset(8, device=0)
    rng.seed_and_offset(40, device=1)
    state = through_a_file(rng.snapshot())
    rng.seed_and_offset(100, device=1)
    rng.restore(state)
    assert offsets() == [8, 40]
    fake_cuda.current = 1
    rng.restore(state)
    assert offsets() == [40, 8]


def test_a_restore_waits_for_cuda_and_beats_an_earlier_seed(fake_cuda):
    rng.seed_and_offset(8, device=0)
    state, raw = rng.snapshot(), rng.default_generator(0).get_state()

    fake_cuda.new_process()
    torch.manual_seed(1)
    torch.cuda.set_rng_state(raw, 0)
    assert offsets() == [0, 0]  # torch's own restore is lost

    fake_cuda.new_process()
    torch.manual_seed(1)
    rng.restore(state)
    rng.restore(rng.snapshot())  # a checkpoint from before the first kernel keeps it too
    assert not fake_cuda.started
    fake_cuda.current = 1
    assert rng.seed_and_offset(4, device="cuda")[1] == 8


def test_a_later_seed_beats_a_waiting_restore(fake_cuda):
    rng.restore(torch.load(SAMPLE, weights_only=True))
    torch.manual_seed(9)
    assert rng.snapshot()["accelerator"] is None
    assert rng.seed_and_offset(4, device="cuda") == (9, 0)


def test_a_snapshot_from_before_cuda_started_rewinds_it(fake_cuda):
    rng.seed_all(3)
    state = rng.snapshot()
    assert not fake_cuda.started
    first = rng.seed_and_offset(8, device="cuda")
    rng.restore(state)
    assert rng.seed_and_offset(8, device="cuda") == first


def test_capture_is_refused(fake_cuda):
    torch.cuda.init()
    state = rng.snapshot()
    fake_cuda.capturing = True
    stream = rng.default_generator(0)
    for call in (
        rng.snapshot,
        lambda: rng.restore(state),
        lambda: rng.assert_in_sync(stream),
        rng.using(stream).__enter__,
    ):
        with pytest.raises(RuntimeError, match="capture"):
            call()
