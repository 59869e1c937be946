"""A stand-in for CUDA. It shows which generator and range safeproc picks, not that a GPU agrees."""

import random
import struct
import time
import types

import numpy as np
import pytest
import torch


class Philox:
    """The bookkeeping of a CUDA generator."""

    def __init__(self, index):
        self.device = torch.device("cuda", index)
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        offset = self.offset
        time.sleep(0)  # lets another thread in between the read and the write
        return offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset

    def get_state(self):
        return torch.tensor(list(struct.pack("Qq", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state):
        self.seed, self.offset = struct.unpack("Qq", bytes(state.tolist()))


@pytest.fixture
def fake_cuda(monkeypatch):
    """Two devices, not yet started. The queue of calls that wait for the start is torch's own."""
    cuda = torch.cuda
    fake = types.SimpleNamespace(current=0, capturing=False, started=False)

    def init():
        if not fake.started:
            fake.started = True
            cuda.default_generators = Philox(0), Philox(1)
            for call, _ in [
                *cuda._queued_calls,
                *filter(None, cuda._lazy_seed_tracker.get_calls()),
            ]:
                call()

    def current_device():
        init()
        return fake.current

    def new_process():
        fake.started, fake.current = False, 0
        monkeypatch.setattr(cuda, "default_generators", ())
        monkeypatch.setattr(cuda, "_queued_calls", [])
        monkeypatch.setattr(cuda, "_lazy_seed_tracker", type(cuda._lazy_seed_tracker)())

    fake.new_process = new_process
    new_process()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(cuda, "init", init)
    monkeypatch.setattr(cuda, "current_device", current_device)
    for module in cuda, cuda.random:
        monkeypatch.setattr(module, "device_count", lambda: 2)
    monkeypatch.setattr(cuda, "is_initialized", lambda: fake.started)
    monkeypatch.setattr(cuda, "is_current_stream_capturing", lambda: fake.capturing)
    return fake


@pytest.fixture(autouse=True)
def own_global_streams():
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    yield
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


@pytest.fixture
def draw_all():
    """One number from each of the global generators."""
    return lambda: (torch.randint(2**62, ()).item(), np.random.random(), random.random())
