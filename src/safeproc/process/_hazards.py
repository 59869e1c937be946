"""What in this process would harm a fork of it. Looks only at what is loaded already."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal

from .._private_torch import is_in_bad_fork
from . import _openmp, _proc
from ._system import STACKS_THREAD, TRIMMER_THREAD

_TEMPLATE = "start the child with the 'template' start method"
_CUDA_ERROR_NOT_INITIALIZED = 3
_NAMING_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Hazard:
    """One reason why a forked child may hang or fail.

    `severity` is "guarded" if the fork guard cures it, "risky" if the "auto" start method avoids
    it, and "fatal" if the "fork" start method refuses as well.
    """

    kind: str
    detail: str
    remedy: str = _TEMPLATE
    severity: Literal["guarded", "risky", "fatal"] = "risky"

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}; {self.remedy}"


def fork_hazards() -> list[Hazard]:
    """What would harm a child that is forked now. The check imports no torch and starts nothing."""
    if sys.platform != "linux":
        return [Hazard("platform", "forks are checked on Linux only", "do not fork", "fatal")]
    return [*_accelerator_hazards(), *_library_hazards(), *_thread_hazards()]


def tokenizers_would_hang() -> bool:
    setting = os.environ.get("TOKENIZERS_PARALLELISM", "").lower()
    return "tokenizers" in sys.modules and setting not in ("", "off", "false", "f", "no", "n", "0")


def _accelerator_hazards() -> Iterator[Hazard]:
    for name in ("cuda", "xpu", "mtia", "npu"):
        module: Any = getattr(sys.modules.get("torch"), name, None)
        # torch sets this flag also after a look for devices that found none, and started nothing.
        if is_in_bad_fork(module) and module.device_count():
            detail = f"this process was forked after {name} had started"
        elif getattr(module, "is_initialized", bool)():
            detail = f"torch has initialised {name}, which a fork cannot use"
        elif name == "cuda" and _gpu_driver_started():
            detail = "the GPU driver has started (torch.cuda.is_available() is enough for that)"
        else:
            continue
        yield Hazard(name, detail, severity="fatal")


def _gpu_driver_started() -> bool:
    with contextlib.suppress(OSError):  # not loaded
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        count = ctypes.c_int()
        return bool(driver.cuDeviceGetCount(ctypes.byref(count)) != _CUDA_ERROR_NOT_INITIALIZED)
    rocm, opened = "/dev/kfd", (_proc.link(f"self/fd/{fd}") for fd in _proc.listing("self/fd"))
    return os.path.exists(rocm) and rocm in opened


def _library_hazards() -> Iterator[Hazard]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        detail = "a torch.distributed group is live, and its collectives hang in a fork"
        yield Hazard("process-group", detail, severity="fatal")
    if getattr(sys.modules.get("ray"), "is_initialized", bool)():
        yield Hazard("ray", "Ray calls hang in a fork, and the fork keeps Ray's sockets open")
    if tokenizers_would_hang():
        detail = "tokenizers hangs in a fork while TOKENIZERS_PARALLELISM is on"
        yield Hazard("tokenizers", detail, "unset the variable, or " + _TEMPLATE)


# By the names that these libraries give their threads.
_THREAD_HAZARDS = {
    ("pt_autograd",): Hazard("autograd", "backward() raises in a fork", severity="fatal"),
    ("pt_thread_pool", "PTThreadPool"): Hazard(
        "inter-op", "torch's inter-op pool has started, and hangs in a fork", severity="fatal"
    ),
    ("gloo", "pt_gloo", "pt_nccl"): Hazard(
        "gloo", "a communicator's threads are missing in a fork"
    ),
    ("ZMQbg",): Hazard("zmq", "a fork holds the ZMQ context's ports, and cannot use its sockets"),
    ("grpc", "event_engine", "default-executo"): Hazard("grpc", "gRPC is not fork-safe"),
}
_FORK_SAFE_THREADS = ("jemalloc_bg",)


def _thread_names() -> dict[int, str]:
    """A new thread has its maker's name until it has run, so wait for that."""
    deadline = time.monotonic() + _NAMING_SECONDS
    while True:
        names, unsettled = {}, False
        is_ours = _proc.is_ours()
        for entry in _proc.listing("self/task"):
            task = f"self/task/{entry}"
            head, _, tail = _proc.read(f"{task}/stat").decode(errors="replace").rpartition(")")
            if fields := tail.split():  # or it has just ended
                thread = entry if is_ours else [entry, *_proc.pids_of(task)][-1]
                names[thread] = head.partition("(")[2]
                has_no_cpu_time = fields[0] in "RD" and fields[11:13] == ["0", "0"]
                unsettled |= has_no_cpu_time and thread != threading.get_native_id()
        if not unsettled or time.monotonic() > deadline:
            return names
        time.sleep(0.001)


def _thread_hazards() -> Iterator[Hazard]:
    # After a plain fork, Python still has the parent's native id for this thread.
    me = threading.get_ident()
    python_threads = {t.native_id: t.name for t in threading.enumerate() if t.ident != me}
    others = [n for n in python_threads.values() if n not in (TRIMMER_THREAD, STACKS_THREAD)]
    python_threads[threading.get_native_id()] = ""
    if not (names := _thread_names()):
        others.append("any native thread, since /proc does not show them")
    native = [name for tid, name in names.items() if tid not in python_threads]

    for prefixes, hazard in _THREAD_HAZARDS.items():
        if any(name.startswith(prefixes) for name in native):
            native = [name for name in native if not name.startswith(prefixes)]
            yield hazard

    # Maths libraries leave their threads with the process's name, so those can only be counted.
    own_name = names.get(os.getpid(), "")
    others += [n for n in native if n != own_name and not n.startswith(_FORK_SAFE_THREADS)]
    pools = _openmp.loaded_pools()
    runtimes = [pool for pool in pools if pool.user_api == "openmp"]
    nameless = native.count(own_name) - sum(map(_blas_threads, pools))
    if nameless > 0:
        yield from map(_openmp_hazard, runtimes)
    # Beside OpenMP, torch has a pthreadpool of the same size, which it rebuilds in a fork.
    sizes = [max(runtime.num_threads, os.cpu_count() or 1) - 1 for runtime in runtimes]
    if nameless > sum(sizes) + max(sizes, default=0):
        others.append("native threads of an unknown library")
    if others:
        listed = ", ".join(sorted(set(others)))
        yield Hazard(
            "threads", f"a lock that another thread holds stays locked in a fork: {listed}"
        )


def _blas_threads(pool: Any) -> int:
    if pool.internal_api != "openblas" or pool.threading_layer != "pthreads":
        return 0
    with contextlib.suppress(ValueError):  # this build hides the symbols
        running = ctypes.c_int.in_dll(pool.dynlib, "blas_server_avail").value
        return running and ctypes.c_int.in_dll(pool.dynlib, "blas_num_threads").value - 1
    return int(pool.num_threads) - 1


def _openmp_hazard(runtime: Any) -> Hazard:
    detail = f"{runtime.filepath} may have a pool, which hangs a fork's first parallel operation"
    if _openmp.can_release(runtime):
        return Hazard("openmp", detail, "fork under safeproc.fork_guard()", "guarded")
    return Hazard("openmp", detail + ", and it is too old to release it")
