"""`safeproc doctor --self-test`: real ranks on this machine's devices, and what they could do."""

from __future__ import annotations

import hashlib
import os
import platform
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import broadcast, rng
from ._launch import launch
from .engine import EngineGroup
from .errors import SafeprocError, WorkerDiedError
from .process import has_ended
from .tensors import _accelerator_type as accelerator_type
from .worker import current_worker

_MOST_RANKS = 8
_START_SECONDS, _CALL_SECONDS = 180, 60
_ELEMENTS = 1 << 21


class _Rank:
    def __init__(self) -> None:
        self.me = current_worker()

    def describe(self) -> dict[str, str]:
        device = self.me.device
        name = getattr(torch.get_device_module(device.type), "get_device_name", None)
        facts = {"device": f"{device} ({name(device)})" if name else str(device)}
        return facts | {"backends": dist.get_backend_config(), "route": broadcast.auto_transport()}

    def share(self) -> bool:
        expected = torch.arange(_ELEMENTS).remainder(251).to(torch.uint8)
        sent = {"fp8": expected.to(self.me.device).view(torch.float8_e4m3fn), "host": expected}
        got = broadcast.broadcast_object(None if self.me.rank else sent, timeout=_CALL_SECONDS)
        is_exact = got["fp8"].view(torch.uint8).cpu().equal(expected)
        return bool(
            is_exact and got["fp8"].device == self.me.device and got["host"].equal(expected)
        )

    def update(self) -> bool:
        expected = torch.arange(_ELEMENTS).remainder(251).float().to(self.me.device)
        if self.me.rank == 0:
            broadcast.send_weights({"weight": expected}, timeout=_CALL_SECONDS)
            return True
        weight = torch.zeros_like(expected, dtype=torch.bfloat16)
        broadcast.receive_weights({"weight": weight}, timeout=_CALL_SECONDS)
        return weight.float().equal(expected)

    def draw(self) -> tuple[str, bool]:
        """A digest of its next numbers, and whether a snapshot repeats them."""

        def numbers() -> str:
            start = rng.seed_and_offset(4, device=self.me.device)
            drawn = torch.rand(8, device=self.me.device).tolist()
            return hashlib.sha256(repr((start, drawn)).encode()).hexdigest()

        state, first = rng.snapshot(), numbers()
        rng.restore(state)
        return first, numbers() == first

    def die_in_a_collective(self) -> None:
        if self.me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        self.share()


class _Checks:
    """Each method raises if its check fails."""

    def __init__(self, report: dict[str, Any]) -> None:
        self._report = report
        self._digests: list[str] = []

    def launch(self) -> None:
        count = torch.accelerator.device_count()
        size = min(max(count, 2), _MOST_RANKS)
        devices = [
            f"{accelerator_type()}:{rank % count}" if count else "cpu" for rank in range(size)
        ]
        # NCCL takes two ranks on one GPU if they seem to be on two hosts.
        apart = [{"NCCL_HOSTID": f"rank{r}", "NCCL_SOCKET_IFNAME": "lo"} for r in range(size)]
        self.engines: EngineGroup = launch(
            _Rank,
            world_size=size,
            seed=0,
            device=devices,
            env=apart if count == 1 else None,
            start_timeout=_START_SECONDS,
            max_restarts=1,
        ).options(timeout=_START_SECONDS + _CALL_SECONDS)
        self._pids = self.engines.pids
        self._report["ranks"] = self.engines.call("describe")

    def broadcast(self) -> None:
        _require(all(self.engines.call("share")), "a tensor arrived changed, or on another device")

    def weight_update(self) -> None:
        _require(all(self.engines.call("update")), "the weights arrived changed")

    def generators(self) -> None:
        digests, repeats = zip(*self.engines.call("draw"), strict=True)
        self._digests = list(digests)
        _require(len(set(digests)) == len(digests), "two ranks drew the same numbers")
        _require(all(repeats), "a restored snapshot gave other numbers")

    def kill_and_restart(self) -> None:
        try:
            self.engines.call("die_in_a_collective")
        except WorkerDiedError as error:
            _require(error.rank == 1, f"the wrong rank was named: {error}")
        else:
            raise SafeprocError("the death went unnoticed")
        digests = [digest for digest, _ in self.engines.call("draw")]
        _require(digests == (self._digests or digests), "the new ranks have other streams")
        self.broadcast()

    def close(self) -> None:
        pids = [*self._pids, *self.engines.pids]
        self.engines.close()
        _require(all(has_ended(pid, None) for pid in filter(None, pids)), "a rank lives on")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SafeprocError(otherwise)


def self_test() -> dict[str, Any]:
    report: dict[str, Any] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "kernel": f"{platform.release()} {platform.machine()}",
        "ranks": [],
        "checks": [],
    }
    checks = _Checks(report)
    rest = checks.broadcast, checks.weight_update, checks.generators, checks.kill_and_restart
    for check in (checks.launch, *rest, checks.close):
        report["checks"].append(_outcome(check))
        if not hasattr(checks, "engines"):
            break
    return report


def _outcome(check: Callable[[], None]) -> dict[str, Any]:
    started, error = time.monotonic(), None
    try:
        check()
    except Exception as caught:
        error = f"{type(caught).__name__}: {caught}"
    name, seconds = check.__name__.replace("_", " "), round(time.monotonic() - started, 2)
    return {"name": name, "passed": error is None, "seconds": seconds, "error": error}


def as_markdown(report: dict[str, Any]) -> str:
    lines = ["safeproc self-test: Python {python}, torch {torch}, Linux {kernel}".format(**report)]
    lines.append("")
    for number, rank in enumerate(report["ranks"]):
        lines.append("- rank {}: {device}, with {backends} and {route}".format(number, **rank))
    lines += "", "| Check | Result | Seconds |", "|---|---|---|"
    for check in report["checks"]:
        result = "passed" if check["passed"] else "FAILED"
        lines.append(f"| {check['name']} | {result} | {check['seconds']} |")
    for check in report["checks"]:
        if check["error"]:
            lines += "", f"{check['name']}:", "```", check["error"], "```"
    return "\n".join(lines)
