"""Ray itself, which is optional."""

from __future__ import annotations

from typing import Any


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        hint = 'install safeproc with its extra "ray", such as: pip install ".[ray]" in its folder'
        raise ImportError(f"this needs safeproc[ray]; {hint}", name="ray") from error
    return ray
