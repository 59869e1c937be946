"""One reading of every `dtype=` argument."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

Dtype = torch.dtype | str | np.dtype[Any] | type


def resolve_dtype(dtype: Dtype) -> torch.dtype:
    """A torch dtype, from itself, its name as a config file has it, or its numpy twin."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = ""
    if isinstance(dtype, str):
        name = dtype.strip().lower().removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type):
        name = np.dtype(dtype).name
    found = vars(torch).get(name)  # getattr could import a submodule
    if not isinstance(found, torch.dtype):
        raise TypeError(
            f"{dtype!r} is not a torch dtype; give one such as torch.bfloat16 or 'float8_e4m3fn'"
        )
    return found


def is_quantised(dtype: torch.dtype) -> bool:
    """fp8 and fp4. torch counts them as floating point, but they mean little without a scale."""
    return dtype.is_floating_point and dtype.itemsize == 1
