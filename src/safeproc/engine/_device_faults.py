"""After an illegal access or a failed assertion on a GPU, only a new process can use it again."""

from __future__ import annotations

import re

import torch

from ..process import accelerator_module
from ..tensors import _is_capturing as is_capturing, _resolve_device as resolve_device

_FATAL = re.compile(
    r"(CUDA|HIP) error: (an illegal|device-side assert|misaligned|unspecified launch|uncorrectable)"
)


def is_fatal(error: BaseException) -> bool:
    """Whether this process's device is lost, by the time of an error that may only be an effect."""
    if isinstance(error, RuntimeError) and _FATAL.match(str(error)):
        return True
    # An error that can be cured is reported only once.
    return _device_fails() and _device_fails()


def _device_fails() -> bool:
    module = accelerator_module()
    if not getattr(module, "is_initialized", bool)():
        return False
    try:
        device = resolve_device(torch.accelerator.current_accelerator().type)  # type: ignore[union-attr]
        if not is_capturing(device):
            # A query does not wait, as a synchronization would for a transfer that is stuck.
            stream = getattr(module, "current_stream", bool)()
            getattr(stream, "query", getattr(module, "synchronize", bool))()
    except RuntimeError:
        return True
    return False
