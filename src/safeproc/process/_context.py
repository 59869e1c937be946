"""multiprocessing contexts whose processes start through safeproc."""

from __future__ import annotations

import dataclasses
import functools
import os
import signal
from multiprocessing import context, process, util
from typing import TYPE_CHECKING, Any

from .. import _private_cpython as cpython
from ..errors import WorkerDiedError
from ._main_module import dump_with_main, load_with_main
from ._start import METHODS, checked_method, choose_method, start

if TYPE_CHECKING:
    from ._helper import Main

_received_fds: list[int] = []


@dataclasses.dataclass
class _PassedDescriptor:
    index: int

    def detach(self) -> int:
        return _received_fds[self.index]


class _Popen:
    """The interface that multiprocessing expects of a start method."""

    DupFd = _PassedDescriptor

    def __init__(self, owner: _Process) -> None:
        self._fds: list[int] = []
        method = choose_method(owner._method)
        main = functools.partial(_run, owner) if method == "fork" else self._pickled(owner)
        self._child = child = start(method, main, self._fds, module="torch")
        self.close = util.Finalize(self, child.close)
        self.sentinel = child.fileno()
        try:
            child.wait(None, until=lambda: child.pid)
            if child.pid is None:
                raise WorkerDiedError(f"the {method} process ended before it started a child")
        except BaseException:
            self.close()
            raise
        self.pid = child.pid

    def _pickled(self, owner: _Process) -> Main:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            pickles = dump_with_main(owner, self._fds)
        finally:
            context.set_spawning_popen(None)
        # A tracker of the child's own would unlink the shared memory that it attaches to.
        tracker = cpython.resource_tracker_fd()
        index = None if tracker is None else self.duplicate_for_child(tracker)
        return functools.partial(_load_and_run, pickles, index)

    def duplicate_for_child(self, fd: int) -> int:
        self._fds.append(fd)
        return len(self._fds) - 1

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


def _load_and_run(pickles: tuple[bytes, bytes], tracker: int | None, fds: list[int]) -> int:
    _received_fds[:] = fds
    if tracker is not None:
        cpython.use_resource_tracker(fds[tracker])
    with cpython.inheriting():
        loaded = load_with_main(*pickles)
    return _run(loaded, fds)


def _run(child: Any, fds: list[int]) -> int:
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
