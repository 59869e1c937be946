"""Children of a clean interpreter. A template serves many requests; a spawn serves one."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Sequence
from typing import NoReturn

from ._child import Child, control_pair, run_and_exit
from ._keeper import birth_time, fork_kept
from ._lifeline import die_with_writer
from ._seeding import child_entropy, seed_globals
from ._system import memory_file, set_title

Main = Callable[[list[int]], "int | None"]

_MAX_DESCRIPTORS = 253  # the kernel's limit for one message
_REQUESTS, _LIFELINE = 3, 4  # the helper's descriptors
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from safeproc.process._template import serve; serve(sys.argv[1])"
)
# Libraries read these as they load, so a template that saw other values is of no use.
_READ_AT_IMPORT = (
    *("LD_", "PYTHON", "MALLOC_", "GLIBC_", "TORCH", "PYTORCH", "ATEN_", "NPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_"),
)


@dataclasses.dataclass
class _Request:
    main: bytes
    preload: str
    owner: int
    owner_birth: int | None
    environ: dict[str, str]
    path: list[str]
    argv: list[str]
    entropy: bytes


class _Helper:
    """The owner's end of a fresh interpreter that runs `serve`."""

    def __init__(self, role: str) -> None:
        import fcntl

        self.conditions = _conditions()
        self.requests, theirs = control_pair()
        lifeline, self._lifeline = os.pipe()
        # Moved up first, so that placing one cannot overwrite the other.
        passed = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in (theirs, lifeline)]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        try:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *flags, "-c", _BOOT, role, *map(str, sys.path)],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, passed[0], _REQUESTS),
                    (os.POSIX_SPAWN_DUP2, passed[1], _LIFELINE),
                ],
                setsigmask=signal.valid_signals(),
            )
        except BaseException:
            self.disconnect()
            raise
        finally:
            for fd in (*passed, lifeline, theirs.detach()):
                os.close(fd)

    def request(self, main: Main, fds: Sequence[int], preload: str) -> socket.socket:
        request = _Request(
            pickle.dumps(main),
            preload,
            os.getpid(),
            birth_time(os.getpid()),
            dict(os.environ),
            sys.path,
            sys.argv,
            child_entropy(),
        )
        ours, theirs = control_pair()
        with theirs, open(memory_file("request"), "wb") as file, contextlib.ExitStack() as undo:
            undo.callback(ours.close)
            pickle.dump(request, file)
            file.seek(0)
            directory = os.open(".", os.O_PATH)
            try:
                passed = [file.fileno(), theirs.fileno(), directory, 0, 1, 2, *fds]
                if len(passed) > _MAX_DESCRIPTORS:
                    raise ValueError(f"{len(fds)} descriptors are too many to pass to a child")
                socket.send_fds(self.requests, [b"go"], passed)
            finally:
                os.close(directory)
            undo.pop_all()
        return ours

    def disconnect(self) -> None:
        self.requests.close()
        os.close(self._lifeline)

    def is_usable(self) -> bool:
        ended = select.poll()
        ended.register(self.requests, select.POLLIN)
        return not ended.poll(0) and self.conditions == _conditions()

    def stop(self) -> None:
        """Its children live on: their keepers watch the owner, not the template."""
        self.disconnect()
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _conditions() -> object:
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_IMPORT)}
    network = os.readlink("/proc/self/ns/net")
    return variables, os.sched_getaffinity(0), os.geteuid(), os.getegid(), network


_template: _Helper | None = None
_template_lock = threading.Lock()


def start_spawned(main: Main, fds: Sequence[int], preload: str) -> Child:
    helper = _Helper("spawn")
    try:
        child = Child(helper.request(main, fds, preload), keeper=helper.pid)
    except BaseException:
        helper.stop()
        raise
    helper.disconnect()
    return child


def start_from_template(main: Main, fds: Sequence[int], preload: str) -> Child:
    global _template
    with _template_lock:
        if _template is not None and not _template.is_usable():
            stop_template()
        if _template is None:
            _register_hooks()
            _template = _Helper("template")
        return Child(_template.request(main, fds, preload), keeper=None)


def stop_template() -> None:
    global _template
    template, _template = _template, None
    if template is not None:
        template.stop()


@functools.cache
def _register_hooks() -> None:
    atexit.register(stop_template)
    os.register_at_fork(after_in_child=_forget_template)


def _forget_template() -> None:
    global _template, _template_lock
    if _template is not None:
        _template.disconnect()
    _template, _template_lock = None, threading.Lock()


def serve(role: str) -> NoReturn:
    """The helper's main. It starts with all signals blocked, and keeps them so."""
    os.closerange(_LIFELINE + 1, os.sysconf("SC_OPEN_MAX"))
    requests = socket.socket(fileno=_REQUESTS)
    if role == "template":
        die_with_writer(_LIFELINE)
        set_title("safeproc-template")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 16, _MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        with open(fds.pop(0), "rb") as file:
            request: _Request = pickle.load(file)
        if role == "template":
            _preload(request.preload)
        abandoned = select.poll()
        abandoned.register(fds[0], select.POLLIN)
        if role == "spawn" or (not abandoned.poll(0) and os.fork() == 0):
            requests.close()
            os.close(_LIFELINE)
            run_and_exit(functools.partial(_become_child, request, *fds))
        for fd in fds:
            os.close(fd)


def _preload(module: str) -> None:
    if module not in sys.modules:
        with contextlib.suppress(Exception):  # the child meets it again, and can report it
            importlib.import_module(module)
        gc.freeze()  # or each child's first collection would copy every page


def _become_child(request: _Request, control: int, directory: int, *passed: int) -> int | None:
    fork_kept(control, request.owner, request.owner_birth)
    fds = list(passed)
    for fd in fds:
        os.set_inheritable(fd, False)
    for standard in range(3):
        os.dup2(fds[0], standard)
        os.close(fds.pop(0))
    os.fchdir(directory)
    os.close(directory)
    os.environ.clear()
    os.environ.update(request.environ)
    time.tzset()
    tempfile.tempdir = None
    sys.path[:], sys.argv[:] = request.path, request.argv
    importlib.invalidate_caches()
    sys.modules["__main__"] = types.ModuleType("__main__")
    set_title("safeproc-child")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    importlib.import_module(request.preload)
    seed_globals(request.entropy)
    main: Main = pickle.loads(request.main)
    return main(fds)
