"""The `safeproc` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import importlib
import json
import os
import platform
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .errors import SafeprocError
from .process import (
    can_release,
    choose_method,
    cpu_quota,
    describe_exit,
    fork_guard,
    fork_hazards,
    memory_file,
    missing_features,
    openmp_runtimes,
    require_linux,
    start,
    usable_cpus,
)

_HANG_SECONDS = 3.0
_IMPORT_SECONDS = 300.0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safeproc")
    doctor = parser.add_subparsers(dest="command", required=True).add_parser(
        "doctor", help="report what this machine offers, and try a plain and a guarded fork"
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.add_argument(
        "--import", dest="module", help="show the fork hazards that importing MODULE causes instead"
    )
    doctor.add_argument(
        "--self-test", action="store_true", help="launch ranks on this machine's devices instead"
    )
    options = parser.parse_args(argv)
    if options.self_test and options.module is not None:
        doctor.error("give --self-test or --import, not both")
    try:
        require_linux("safeproc doctor")
        if options.self_test:
            return _self_test(options.json)
        if options.module is None:
            report = _in_fresh_process(_examine_machine)
        else:
            report = _in_fresh_process(_examine_import, options.module.strip())
    except SafeprocError as error:
        print(f"safeproc doctor: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0 if report.get("guarded_fork", "works") == "works" else 1


def _self_test(as_json: bool) -> int:
    from ._self_test import as_markdown, self_test

    report = self_test()
    print(json.dumps(report, indent=2) if as_json else as_markdown(report))
    return 0 if all(check["passed"] for check in report["checks"]) else 1


def _in_fresh_process(examine: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """Whatever the examination starts, prints or crashes stays out of this process.

    It is no process of `get_context`, in which even a plain fork would be guarded.
    """
    reader, writer = Pipe(duplex=False)
    with writer:
        main = functools.partial(_send_report, examine, args)
        child = start("spawn", main, [writer.fileno()], module=__name__)
    with reader, contextlib.closing(child):
        if not reader.poll(_IMPORT_SECONDS):
            raise SafeprocError(f"there was no result after {_IMPORT_SECONDS:.0f} s")
        try:
            report: dict[str, Any] | str = reader.recv()
        except EOFError:
            child.wait(_HANG_SECONDS)
            end = "closed its pipe" if child.exitcode is None else describe_exit(child.exitcode)
            raise SafeprocError(f"the examining process {end}") from None
    if isinstance(report, str):
        raise SafeprocError(report)
    return report


def _send_report(examine: Callable[..., Any], args: Sequence[Any], fds: list[int]) -> None:
    os.dup2(2, 1)
    pipe = Connection(fds[0])
    try:
        pipe.send(examine(*args))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def _examine_import(module: str) -> dict[str, Any]:
    sys.path.insert(0, "")  # as `python -c` would find it
    before = fork_hazards()
    importlib.import_module(module)
    hazards = [dataclasses.asdict(hazard) for hazard in fork_hazards() if hazard not in before]
    return {"module": module, "hazards": hazards, "auto_start_method": choose_method("auto")}


def _examine_machine() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from .tensors import _accelerator_type as accelerator_type

    try:
        os.close(memory_file("doctor"))
        unnamed = "works"
    except OSError as error:
        unnamed = f"fails: {error}"
    shm_free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None
    gpus = [f"{accelerator_type()}:{i}" for i in range(torch.accelerator.device_count())]
    return {
        "python": platform.python_version(),
        "torch": torch.__version__ + "",  # a plain str, or the caller would import torch for it
        "openmp": [
            {"library": r.filepath, "threads": r.num_threads, "releasable": can_release(r)}
            for r in openmp_runtimes()
        ],
        "cpus": {"machine": os.cpu_count(), "quota": cpu_quota(), "usable": usable_cpus()},
        "shared_memory": {"memfd": unnamed, "dev_shm_free_bytes": shm_free},
        "devices": ["cpu", *gpus],
        "backends": [name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)],
        "missing": missing_features(),
        "plain_fork": _try_fork(contextlib.nullcontext()),
        "guarded_fork": _try_fork(fork_guard()),
    }


def _try_fork(guard: contextlib.AbstractContextManager[None]) -> str:
    import torch

    torch.set_num_threads(2)
    torch.ones(1 << 20).to(torch.bfloat16)
    with guard:
        child = os.fork()
    if child == 0:
        try:
            torch.ones(1 << 20).to(torch.bfloat16)
            os._exit(0)
        finally:
            os._exit(1)
    deadline = time.monotonic() + _HANG_SECONDS
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return describe_exit(os.waitstatus_to_exitcode(status)) if status else "works"
        time.sleep(0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return "hangs"


def _as_text(report: dict[str, Any]) -> str:
    def rows(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [", ".join(f"{k.replace('_', ' ')}: {rows(v)[0]}" for k, v in value.items())]
        if isinstance(value, list):
            return [row for item in value for row in rows(item)] or ["none"]
        return ["none" if value is None else str(value)]

    return "\n".join(
        f"{name.replace('_', ' ') if index == 0 else '':19}{row}"
        for name, value in report.items()
        for index, row in enumerate(rows(value))
    )
