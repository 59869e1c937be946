"""Work on a group's device backend, which can be watched, and called off by an abort.

NCCL may block in any call, as it does while it makes a communicator, and may never notice that a
peer is gone. So the calls run on a thread of their own, and the caller compares notes with the
other ranks meanwhile.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ..errors import BroadcastError
from ..tensors import _select_device as select_device
from ._transport import Members

REPORT_SECONDS = 0.1

_ABORT_SECONDS, _STOP_SECONDS = 5.0, 0.2
_LONGEST_PAUSE_SECONDS = 0.02

# How far a job has come. In the first, the device is still busy with the caller's earlier work.
_QUEUED, _LAUNCHING, _LAUNCHED, _DONE = range(4)

# For each group that has not been aborted, the senders and receivers that have been connected.
connections: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


def abort_if_connected(group: Any) -> None:
    """For a failure between transfers, after which NCCL would wait for the lost rank as well."""
    if group is not None and group in connections:
        (thread := _abort_thread(group)).start()
        thread.join(_ABORT_SECONDS)


def _abort_thread(group: Any) -> threading.Thread:
    return threading.Thread(None, _abort, "safeproc-abort", [group], daemon=True)


def _abort(group: Any) -> None:
    connections.pop(group, None)
    with contextlib.suppress(AttributeError, RuntimeError):  # a backend that has no abort
        group.abort()


class Report(NamedTuple):
    stage: int
    is_overdue: bool
    error: tuple[float, str] | None  # with its time, since an abort makes the others fail too


class Job:
    """Runs `action(job)` on the caller's stream. An exception in the `with` block aborts it."""

    def __init__(self, members: Members, device: torch.device, action: Callable[[Job], Any]):
        self.group, self.device = members.group(), device
        self.result: Any = None
        self.error: tuple[float, str] | None = None
        self._is_host, self._module = device.type == "cpu", torch.get_device_module(device.type)
        self._stream: Any = None
        self._earlier_work: Any = None
        if not self._is_host and hasattr(self._module, "current_stream"):
            self._stream = self._module.current_stream(device)
            self._earlier_work = getattr(self._stream, "record_event", bool)()
        self._stage, self._ended = _LAUNCHING, threading.Event()
        self._in_flight: dict[int, Any] = {}
        self._abort = _abort_thread(self.group)
        self._aborting = threading.Lock()
        self._thread = threading.Thread(None, self._run, "safeproc-device", [action], daemon=True)

    def __enter__(self) -> Job:
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.abort()
            with contextlib.suppress(RuntimeError):  # the job's thread is just starting it
                self._abort.join(_ABORT_SECONDS)
        self._thread.join(_STOP_SECONDS)

    def wait(self, seconds: float) -> bool:
        return self._ended.wait(max(seconds, 0))

    def report(self, deadline: float) -> Report:
        stage, is_overdue = self._stage, time.monotonic() > deadline
        if is_overdue and stage != _DONE and self._earlier_work and not self._earlier_work.query():
            stage = _QUEUED
        return Report(stage, is_overdue, self.error)

    def abort(self) -> None:
        """Only that frees the device, and lets `destroy_process_group` return. It may block too."""
        if self._aborting.acquire(False):
            self._abort.start()

    # For the action.

    def launch(self, communicator: int, operation: Callable[..., Any], *args: Any) -> None:
        """The stream waits for it, so it is ordered with the caller's work."""
        self._check_live()
        work = operation(*args)
        if self._aborting.locked():
            _abort(self.group)  # again, since the call may have made a communicator after that
            self._check_live()
        work.wait()
        if not (self._is_host and work.is_completed()):
            self._in_flight[communicator] = work  # earlier ones have ended when this has

    def settle(self) -> None:
        """Wait on the host. A device signals nobody, so look at growing intervals."""
        started = time.monotonic()
        while self._in_flight:
            work = self._in_flight.popitem()[1]
            while not work.is_completed():
                self._check_live()
                time.sleep(min((time.monotonic() - started) / 64, _LONGEST_PAUSE_SECONDS))
            work.wait()  # NCCL counts a failure as complete, and raises it only here
        self._check_live()

    def _check_live(self) -> None:
        if self._aborting.locked():
            raise BroadcastError("the transfer was aborted")

    def _run(self, action: Callable[[Job], Any]) -> None:
        try:
            select_device(self.device)
            if self._stream is not None and hasattr(self._module, "set_stream"):
                self._module.set_stream(self._stream)
            with torch.inference_mode():  # the only mode that may write to every tensor
                self.result = action(self)
            self._stage = _LAUNCHED
            self.settle()
            self._stage = _DONE
        except BaseException as error:
            self.error = time.time(), f"{type(error).__name__}: {error}"
            self.abort()  # at once, or NCCL's watchdog sees the error and ends the process
        finally:
            self._ended.set()


def supervise(
    job: Job,
    members: Members,
    ranks: Iterable[int],
    deadline: float,
    compare: Callable[[Report], Mapping[int, Report]],
) -> None:
    """Run the job until it is done on all `ranks`, or has failed on any.

    `compare` gives the reports of those that it can reach, and raises if one is dead or silent.
    """
    with job:
        while True:
            job.wait(min(REPORT_SECONDS, deadline - time.monotonic()))
            reports = compare(job.report(deadline))
            if errors := [(each.error, rank) for rank, each in reports.items() if each.error]:
                (_, text), rank = min(errors)
                raise failure(members, rank, text)
            if all(each.stage == _DONE for each in reports.values()):
                return
            if any(each.is_overdue for each in reports.values()):
                stages = {r: reports[r].stage if r in reports else _QUEUED for r in ranks}
                last = {rank for rank, stage in stages.items() if stage == min(stages.values())}
                raise members.late(last - {members.rank} or last)


ONE_GPU_EACH = (
    'NCCL needs a GPU for each rank. Give each its own, as with device="cuda", or use a gloo group'
)


def failure(members: Members, rank: int, text: str) -> BroadcastError:
    name, cure = members.names[rank], f" ({ONE_GPU_EACH})" * ("Duplicate GPU" in text)
    return BroadcastError(f"rank {name} failed in a transfer on its device{cure}: {text}", name)
