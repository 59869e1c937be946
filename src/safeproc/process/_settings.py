"""What a fork inherits from its owner, and any other child has to be told."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import operator
import os
import re
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._private_cpython import multiprocessing_logging, set_multiprocessing_logging
from . import _proc

# Under torch. Setting one of these may change later ones, so the order matters.
_TORCH_ATTRIBUTES = (
    "utils.deterministic.fill_uninitialized_memory",
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"backends.mkldnn.{name}" for name in ("enabled", "deterministic")),
    *(f"backends.cuda.matmul.allow_{n}16_reduced_precision_reduction" for n in ("fp", "bf")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    *(
        f"backends.{owner}fp32_precision"
        for owner in (
            *("", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul."),
            *("mkldnn.", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."),
        )
    ),
)


class SystemSettings(NamedTuple):
    umask: int
    limits: dict[int, tuple[int, int]]
    niceness: int

    @classmethod
    def current(cls) -> SystemSettings:
        import resource

        # os.umask can read the mask only by changing it, which other threads would see.
        if shown := re.search(rb"Umask:\s*(\d+)", _proc.read("self/status")):
            umask = int(shown[1], 8)
        else:
            os.umask(umask := os.umask(0o077))
        kinds = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
        return cls(umask, {kind: resource.getrlimit(kind) for kind in kinds}, os.nice(0))

    def apply(self) -> None:
        import resource

        os.umask(self.umask)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        for kind, limit in self.limits.items():
            with contextlib.suppress(OSError, ValueError):  # only root may raise a hard limit
                resource.setrlimit(kind, limit)


def log_levels() -> dict[str, int]:
    return {logger.name: logger.level for logger in loggers() if logger.level}


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def set_log_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def python_settings() -> dict[str, Any]:
    """Those of the interpreter, and of torch if it is loaded. Reading them starts nothing."""
    return {name: _value(read) for name, (read, _) in _accessors().items()}


def apply_python_settings(values: dict[str, Any]) -> None:
    for name, (read, write) in _accessors().items():
        if values.get(name, ...) not in (..., _value(read)):
            write(values[name])


def _value(read: Callable[[], Any]) -> Any:
    """torch refuses its old names for precision once the new ones are used. 2.8 lacks the new."""
    try:
        return read()
    except (RuntimeError, AttributeError):
        return ...


def _set_attribute(root: object, path: str, value: object) -> None:
    owner, _, name = path.rpartition(".")
    setattr(operator.attrgetter(owner)(root), name, value)


def _accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    me = multiprocessing.current_process()
    accessors: dict[str, Any] = {
        "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
        "socket timeout": (socket.getdefaulttimeout, socket.setdefaulttimeout),
        "start method": (
            functools.partial(multiprocessing.get_start_method, allow_none=True),
            functools.partial(multiprocessing.set_start_method, force=True),
        ),
        "multiprocessing's log": (multiprocessing_logging, set_multiprocessing_logging),
        "authkey": (lambda: bytes(me.authkey), functools.partial(setattr, me, "authkey")),
        "log levels": (log_levels, set_log_levels),
        "disabled logs": (lambda: logging.root.manager.disable, logging.disable),
    }
    if (torch := sys.modules.get("torch")) is None:
        return accessors
    sharing, cuda = torch.multiprocessing, torch.backends.cuda
    accessors |= {
        "dtype": (
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "sharing": (sharing.get_sharing_strategy, sharing.set_sharing_strategy),
        "threads": (torch.get_num_threads, torch.set_num_threads),
    }
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp"):
        accessors[name] = getattr(cuda, f"{name}_enabled"), getattr(cuda, f"enable_{name}")
    for path in _TORCH_ATTRIBUTES:
        read = functools.partial(operator.attrgetter(path), torch)
        accessors[path] = read, functools.partial(_set_attribute, torch, path)
    return accessors
