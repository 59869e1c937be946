"""multiprocessing contexts whose processes start through safeproc."""

from __future__ import annotations

import functools
import os
import signal
from multiprocessing import context, process, util
from typing import Any

from .. import _private_cpython as cpython
from ..errors import WorkerDiedError
from ..process import (
    METHODS,
    Child,
    checked_method,
    choose_method,
    install_fork_guard,
    never_started,
    start,
)
from . import _queues
from ._attachments import expect
from ._main_module import dump_with_main, load_with_main

_START_SECONDS = 600


def _start(owner: _Process, method: str) -> Child:
    if method == "fork":
        return start(method, functools.partial(_run, owner), [], module="torch")
    pickles, attachments = dump_with_main(owner)
    return start(method, functools.partial(_load_and_run, pickles), attachments.fds, module="torch")


class _Popen:
    """The interface that multiprocessing expects of a start method."""

    def __init__(self, owner: _Process) -> None:
        self._child = child = _start(owner, choose_method(owner._method))
        self.close = util.Finalize(self, child.close)
        self.sentinel = child.fileno()
        try:
            child.wait(_START_SECONDS, until=lambda: child.pid)
            if child.pid is None:
                raise WorkerDiedError(f"{owner.name} never started: {never_started()}")
        except BaseException:
            self.close()
            raise
        self.pid = child.pid

    @property
    def returncode(self) -> int | None:
        return self._child.exitcode

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        self._child.poll()
        return None if self.returncode is None else self.wait()

    def wait(self, timeout: float | None = None) -> int | None:
        self._child.wait(timeout)
        return self.returncode

    def interrupt(self) -> None:
        self._child.signal(signal.SIGINT)

    def terminate(self) -> None:
        self._child.signal(signal.SIGTERM)

    def kill(self) -> None:
        self._child.signal(signal.SIGKILL)


def _load_and_run(pickles: tuple[bytes, bytes], fds: list[int]) -> int:
    expect(fds)
    with cpython.inheriting():
        loaded = load_with_main(*pickles)
    return _run(loaded, fds)


def _run(child: Any, fds: list[int]) -> int:
    install_fork_guard()
    never_ready, _ = os.pipe()  # the child does not live to see its parent's end
    return cpython.run_process(child, never_ready)


class _Process(process.BaseProcess):
    _start_method = None
    _method = "auto"
    _Popen = staticmethod(_Popen)


class _ForkProcess(_Process):
    _method = "fork"


class _TemplateProcess(_Process):
    _method = "template"


class _SpawnProcess(_Process):
    _method = "spawn"


class _MayFork(str):
    """Neither equal nor unequal to "fork".

    Where the name equals that, locks cannot be passed to a template's child. Where it is unequal,
    an executor starts its thread after one worker, and then only that worker would be a fork.
    """

    __hash__ = str.__hash__

    def __ne__(self, other: object) -> bool:
        return other != "fork" and super().__ne__(other)


class _Context(context.BaseContext):
    def __init__(self, kind: type[_Process]) -> None:
        self.Process = kind
        self._name = _MayFork("auto") if kind is _Process else kind._method

    def Pipe(self, duplex: bool = True) -> Any:
        return _queues.pipe(duplex)

    def Queue(self, maxsize: int = 0) -> Any:
        return _queues.Queue(maxsize, ctx=self)

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return _queues.JoinableQueue(maxsize, ctx=self)

    def SimpleQueue(self) -> Any:
        return _queues.SimpleQueue(ctx=self)


_CONTEXTS = dict(
    zip(
        METHODS,
        map(_Context, (_Process, _ForkProcess, _TemplateProcess, _SpawnProcess)),
        strict=True,
    )
)


def get_context(method: str = "auto") -> Any:
    """A multiprocessing context, for Process, Pool, ProcessPoolExecutor and DataLoader.

    Its processes start safely, get random streams of their own, and die with this process.
    "auto" chooses each time a process starts.
    """
    return _CONTEXTS[checked_method(method)]
