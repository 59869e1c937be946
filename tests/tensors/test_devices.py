import numpy as np
import pytest
import torch

from safeproc.tensors._devices import resolve_device


@pytest.fixture
def two_gpus(monkeypatch):
    """Checks the reading of the argument only."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)


@pytest.mark.parametrize(
    "device", ["cuda", " CUDA : 1 ", "1", 1, np.int64(1), torch.device("cuda"), "cuda:1"]
)
def test_spellings_of_one_gpu(two_gpus, device):
    assert resolve_device(device) == torch.device("cuda", 1)


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_cpu_and_meta_pass(name):
    assert resolve_device(f"{name.title()}:0") == resolve_device(name) == torch.device(name)


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        *((device, "out of range") for device in (2, -1, "cuda:-1", "cuda:257", "cpu:1")),
        *((device, "write it as") for device in ("", "cuda:", "cuda:0,1", "cuda 0")),
        *((device, "give a str") for device in (True, 0.0, None, ["cpu"])),
        *((device, "has no") for device in ("gpu", "xpu:0", "nn")),
    ],
)
def test_refusals(two_gpus, device, reason):
    with pytest.raises(ValueError, match=f"{reason}.*Devices here: cpu, cuda:0, cuda:1"):
        resolve_device(device)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0])
def test_an_absent_backend(device):
    with pytest.raises(ValueError, match=r"has no .* Devices here: cpu$"):
        resolve_device(device)
