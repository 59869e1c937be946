"""Which releases of vLLM the executor is for. Its interfaces change from one to the next."""

from __future__ import annotations

import importlib.metadata

_SERIES = "0.35"
_HINT = 'install safeproc with its extra "vllm", such as: pip install ".[vllm]" in its folder'


def check_version() -> None:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"safeproc.vllm needs vLLM {_SERIES}.x; {_HINT}", name="vllm") from None
    if not version.startswith(f"{_SERIES}."):
        text = f"safeproc.vllm works with vLLM {_SERIES}.x, and this is vLLM {version}; {_HINT}"
        raise ImportError(text, name="vllm")
