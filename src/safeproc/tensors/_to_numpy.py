"""Tensors to numpy, with no value changed."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import torch

from . import _fp4
from ._arrays import Array

_NUMPY_NAMES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


def to_numpy(tensor: torch.Tensor | Array, *, keep_dtype: bool = False) -> Array:
    """The values of `tensor`, from any device and with or without grad.

    bfloat16, fp8 and fp4 widen to float32, which holds them exactly; with `keep_dtype` they become
    their ml_dtypes twins. Packed fp4 is unpacked, so its last axis doubles. Where nothing had to
    be converted or moved, the array shares the tensor's memory.
    """
    if isinstance(tensor, np.ndarray):
        return tensor
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"expected a tensor, not {type(tensor).__name__}; "
            "for a container use map_tensors(to_numpy, tree)"
        )
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()

    dtype = tensor.dtype
    name = str(dtype).removeprefix("torch.")
    if name in _NUMPY_NAMES:
        return tensor.numpy()
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"torch defines no values for {dtype}; view it as uint8 to get its bytes")
    if dtype == _fp4.FP4:
        if keep_dtype:
            return _fp4.split(tensor).numpy().view(_twin("float4_e2m1fn"))
        return _fp4.unpack(tensor).numpy()
    if keep_dtype:
        return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(_twin(name))
    return tensor.to(torch.complex64 if dtype.is_complex else torch.float32).numpy()


def _twin(name: str) -> np.dtype[Any]:
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"keep_dtype=True needs a release of ml_dtypes that has {name}: "
            "pip install --upgrade ml_dtypes"
        ) from error
    return np.dtype(scalar)
