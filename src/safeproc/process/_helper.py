"""The main of a clean interpreter: a template serves many requests, and a spawn serves one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib.machinery
import logging
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any, NoReturn

from .._private_cpython import interpreter_flags, use_resource_tracker
from ..errors import SafeprocError
from ._child import control_pair, run_and_exit
from ._descendants import mark_descendants
from ._descriptors import receive_descriptors
from ._environment import Changes, Lookups
from ._guard import fork_guard
from ._hazards import fork_hazards
from ._keeper import fork_kept
from ._lifeline import die_with_writer
from ._proc import close_descriptors
from ._seeding import seed_globals
from ._settings import SystemSettings, apply_python_settings
from ._sigterm import set_keeper_terminated
from ._system import set_title

Main = Callable[[list[int]], "int | None"]

REQUESTS, LIFELINE = 3, 4  # the helper's descriptors

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from safeproc.process._helper import serve; serve(sys.argv[1])"
)


@dataclasses.dataclass
class Request:
    main: bytes
    module: str  # that `main` needs
    preload: tuple[str, ...]  # the user's modules
    owner: int
    owner_birth: int | None
    environ: dict[str, str]
    changes: Changes  # that the user asked for, which `environ` includes
    path: list[str]
    argv: list[str]
    script: str | None
    entropy: bytes
    has_tracker: bool  # the last descriptor is that of multiprocessing's resource tracker
    system_settings: SystemSettings
    python_settings: dict[str, Any]


def command_line(role: str) -> list[str]:
    return [python_executable(), *interpreter_flags(), "-c", _BOOT, role, *map(str, sys.path)]


def python_executable() -> str:
    """Where a program embeds Python, `sys.executable` is that program, or empty."""
    given = sys.executable or ""
    if os.path.basename(given).startswith("python") and os.access(given, os.X_OK):
        return given
    installed = os.path.join(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    if os.access(installed, os.X_OK):
        return installed
    if not os.access(given, os.X_OK) or getattr(sys, "frozen", False):
        raise SafeprocError(
            f"sys.executable ({given!r}) is no Python, and there is none at {installed}; "
            "set it to one, or use the 'fork' start method"
        )
    return given


def never_started() -> str:
    return (
        "the process that was to start it has ended or is stuck; check the limits on processes "
        f"and open files, and that sys.executable ({sys.executable}) is a Python with safeproc"
    )


def serve(role: str) -> NoReturn:
    """It starts with all signals blocked, and keeps them so."""
    close_descriptors(keep=range(LIFELINE + 1))
    requests, imports = socket.socket(fileno=REQUESTS), _Imports()
    if role == "template":
        die_with_writer(LIFELINE)
        set_title("safeproc-template")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 16, 2)
        if not message:
            os._exit(0)
        request: Request = pickle.loads(os.pread(fds[0], os.fstat(fds[0]).st_size, 0))
        if role == "template":
            imports.load(request)
        abandoned = select.poll()
        abandoned.register(fds[1], select.POLLHUP)
        if role == "spawn" or (not abandoned.poll(0) and imports.fork() == 0):
            requests.close()
            if role == "template" and (objection := imports.objection(request)):
                text = "a child starts as a fresh interpreter, which is slower, since %s"
                logging.getLogger("safeproc").warning(text, objection)
                run_and_exit(functools.partial(_spawn_instead, request, fds))
            request.environ |= imports.variables_set(request)
            os.close(LIFELINE)
            os.close(fds[0])
            run_and_exit(functools.partial(_become_child, request, fds[1]))
        for fd in fds:
            os.close(fd)


class _Imports:
    """What a template has imported, and what that has read from its environment."""

    def __init__(self) -> None:
        self._environ, self._lookups = dict(os.environ), Lookups()
        self._tried: set[str] = set()
        self._set: dict[str, str] = {}  # by the user's modules
        self._has_users_code = False
        self._hazard: str | None = None

    def load(self, request: Request) -> None:
        if self._import(request.module):
            self._lookups.listed = False  # torch only passes its listing on to subprocesses
        before = dict(os.environ)
        if any([*map(self._import, request.preload)]):
            self._set |= dict(os.environ.items() - before.items())
            self._has_users_code = True
            fatal = [hazard for hazard in fork_hazards() if hazard.severity == "fatal"]
            self._hazard = f"after its preload, {fatal[0].detail}" if fatal else None

    def _import(self, module: str) -> bool:
        if module in self._tried:
            return False
        self._tried.add(module)
        usual = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or every subprocess would succeed
        gc.disable()  # a large import makes little garbage, and many objects to search for it
        # The child meets the error again, and can report it.
        with self._lookups, contextlib.suppress(Exception, SystemExit):
            importlib.import_module(module)
        gc.freeze()  # or each child's first collection would copy every page
        gc.enable()
        signal.signal(signal.SIGCHLD, usual)
        return True

    def variables_set(self, request: Request) -> dict[str, str]:
        """They would be there if the child had done the imports itself."""
        return {name: value for name, value in self._set.items() if name not in request.changes}

    def fork(self) -> int:
        with fork_guard() if self._has_users_code else contextlib.nullcontext():
            return os.fork()

    def objection(self, request: Request) -> str | None:
        """Why the child cannot be a fork of this process."""
        for name, value in request.changes.items():
            if self._environ.get(name) != value and self._lookups.may_have_read(name):
                return f"its {name} differs from the one that the template's imports have read"
        return self._hazard


def _spawn_instead(request: Request, fds: list[int]) -> NoReturn:
    """Become a new interpreter, which finds the same request waiting."""
    ours, theirs = control_pair()
    socket.send_fds(ours, [b"go"], fds)
    ours.close()
    os.dup2(os.dup(theirs.detach()), REQUESTS)
    os.set_inheritable(REQUESTS, True)
    command = command_line("spawn")
    os.execve(command[0], command, request.environ)


def _main_module(script: str | None) -> types.ModuleType:
    """Libraries read the source of a script's classes from its file."""
    main = types.ModuleType("__main__")
    if script is not None:
        # With this name, multiprocessing's own spawn does not run the file in its children.
        main.__file__, main.__spec__ = script, importlib.machinery.ModuleSpec("__main__", None)
    return main


def _become_child(request: Request, control: int) -> int | None:
    request.system_settings.apply()  # first, as the descriptors may need its limit
    link = socket.socket(fileno=control)
    try:
        directory, *fds = receive_descriptors(link)
    except EOFError:  # the owner has given up
        return 1
    set_keeper_terminated(fork_kept(link.detach(), request.owner, request.owner_birth))
    for standard in range(3):
        os.dup2(fds[0], standard)
        os.close(fds.pop(0))
    if request.has_tracker:
        # One of the child's own would unlink the shared memory that the child attaches to.
        use_resource_tracker(fds.pop())
    os.fchdir(directory)
    os.close(directory)
    os.environ.clear()
    os.environ.update(request.environ)
    mark_descendants()  # again, since the line before may have brought the owner's own mark
    time.tzset()
    tempfile.tempdir = None
    sys.path[:], sys.argv[:] = request.path, request.argv
    importlib.invalidate_caches()
    sys.modules["__main__"] = _main_module(request.script)
    set_title("safeproc-child")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    importlib.import_module(request.module)
    apply_python_settings(request.python_settings)
    seed_globals(request.entropy)
    main: Main = pickle.loads(request.main)
    return main(fds)
