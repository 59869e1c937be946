"""The OpenMP runtimes that are loaded in this process."""

from __future__ import annotations

import contextlib
import os
from typing import Any

_OMP_PAUSE_SOFT = 1
_SET_BY_IMPORT = "KMP_DUPLICATE_LIB_OK"  # by threadpoolctl, but the environment is the host's


def import_threadpoolctl() -> Any:
    was_set = _SET_BY_IMPORT in os.environ
    import threadpoolctl

    if not was_set:
        os.environ.pop(_SET_BY_IMPORT, None)
    return threadpoolctl


def loaded_pools() -> list[Any]:
    """threadpoolctl's controllers for the OpenMP and BLAS libraries. Loads and starts nothing."""
    threadpoolctl = import_threadpoolctl()
    try:
        return list(threadpoolctl.ThreadpoolController().lib_controllers)
    except OSError:  # it reads /proc, which takes a descriptor
        return _torchs_runtime(threadpoolctl)


def _torchs_runtime(threadpoolctl: Any) -> list[Any]:
    """A loaded library opens by its name alone, and has the symbols of those that it links to."""
    with contextlib.suppress(OSError):
        runtime = threadpoolctl.OpenMPController(filepath="libtorch_cpu.so", prefix="libgomp")
        return [runtime] if hasattr(runtime.dynlib, "GOMP_parallel") else []
    return []


def openmp_runtimes() -> list[Any]:
    return [pool for pool in loaded_pools() if pool.user_api == "openmp"]


def can_release(runtime: Any) -> bool:
    """Whether the runtime's threads can be ended (OpenMP 5.0; libgomp from GCC 9)."""
    return hasattr(runtime.dynlib, "omp_pause_resource_all")


def release(runtime: Any) -> bool:
    """End the calling thread's pool. The next parallel region builds a new one."""
    if runtime.prefix != "libgomp":
        return True  # LLVM's and Intel's runtimes reset themselves in a child
    return can_release(runtime) and runtime.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0
