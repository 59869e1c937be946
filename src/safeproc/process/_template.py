"""The owner's side of templates and spawns: it starts those interpreters, and asks for children."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Sequence

from .._private_cpython import resource_tracker_fd
from . import _proc
from ._child import Child, control_pair
from ._descriptors import send_descriptors
from ._environment import Changes, environment_with, read_at_start
from ._helper import LIFELINE, REQUESTS, Main, Request, command_line
from ._seeding import child_entropy
from ._settings import SystemSettings, python_settings
from ._system import memory_file


class _Helper:
    """A fresh interpreter that runs `_helper.serve`."""

    def __init__(self, role: str, env: Changes, preloads: bool = False) -> None:
        import fcntl

        self._preloads, self.conditions = preloads, _conditions(preloads)
        command = command_line(role)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            self.requests, requests = control_pair()
            undo.callback(self.requests.close)
            theirs.callback(requests.close)
            lifeline, self._lifeline = os.pipe()
            undo.callback(os.close, self._lifeline)
            theirs.callback(os.close, lifeline)
            actions = []
            for fd, place in ((requests.fileno(), REQUESTS), (lifeline, LIFELINE)):
                # Moved up first, so that placing one cannot overwrite the other.
                theirs.callback(os.close, moved := fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10))
                actions.append((os.POSIX_SPAWN_DUP2, moved, place))
            self.pid = os.posix_spawn(
                command[0],
                command,
                environment_with(env),
                file_actions=actions,
                setsigmask=signal.valid_signals(),
            )
            undo.pop_all()

    def request(
        self, main: Main, fds: Sequence[int], module: str, preload: tuple[str, ...], env: Changes
    ) -> socket.socket:
        tracker = [*filter(None, [resource_tracker_fd()])]
        request = Request(
            pickle.dumps(main),
            module,
            preload,
            os.getpid(),
            _proc.birth_time(os.getpid()),
            environment_with(env),
            env,
            sys.path,
            sys.argv,
            getattr(sys.modules.get("__main__"), "__file__", None),
            child_entropy(),
            bool(tracker),
            SystemSettings.current(),
            python_settings(),
        )
        ours, theirs = control_pair()
        with theirs, open(memory_file("request"), "wb") as file, contextlib.ExitStack() as undo:
            undo.callback(ours.close)
            pickle.dump(request, file)
            file.flush()
            directory = os.open(".", os.O_PATH)
            try:
                send_descriptors(ours, [directory, 0, 1, 2, *fds, *tracker])
                with contextlib.suppress(ConnectionError):  # the child's socket shows its end too
                    socket.send_fds(self.requests, [b"go"], [file.fileno(), theirs.fileno()])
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
        return not ended.poll(0) and self.conditions == _conditions(self._preloads)

    def stop(self) -> None:
        """Its children live on: their keepers watch the owner, not the template."""
        self.disconnect()
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


def _conditions(preloads: bool) -> object:
    """A template that began under other ones is of no use. A user's module may read anything."""
    variables = {k: v for k, v in os.environ.items() if preloads or read_at_start(k)}
    network = _proc.link("self/ns/net")
    return variables, os.sched_getaffinity(0), os.geteuid(), os.getegid(), network


def start_spawned(main: Main, fds: Sequence[int], module: str, env: Changes) -> Child:
    helper = _Helper("spawn", env)
    try:
        child = Child(helper.request(main, fds, module, (), env), keeper=helper.pid)
    except BaseException:
        helper.stop()
        raise
    helper.disconnect()
    return child


class Template:
    """Its process starts with the first child, and ends with the last reference to this."""

    def __init__(self, preload: tuple[str, ...], env: Changes) -> None:
        self.key = preload, dict(env), list(sys.path)
        self._preload, self._env = preload, env
        self._running: list[_Helper] = []  # at most one
        self._lock = threading.Lock()
        weakref.finalize(self, _stop_all, self._running)
        _templates.add(self)

    def start(self, main: Main, fds: Sequence[int], module: str, env: Changes) -> Child:
        with self._lock:
            if not self.is_warm():
                self.stop()
                _register_fork_hook()
                self._running.append(_Helper("template", self._env, bool(self._preload)))
            control = self._running[0].request(main, fds, module, self._preload, env)
        return Child(control, keeper=None)

    def is_warm(self) -> bool:
        return any(helper.is_usable() for helper in self._running)

    def stop(self) -> None:
        _stop_all(self._running)

    def forget(self) -> None:
        """In a fork, whose parent the process belongs to."""
        self._lock = threading.Lock()
        while self._running:
            self._running.pop().disconnect()


def _stop_all(helpers: list[_Helper]) -> None:
    while helpers:
        helpers.pop().stop()


_templates: weakref.WeakSet[Template] = weakref.WeakSet()
plain_template = Template((), {})
_latest = plain_template  # stays warm for the next launch like it


def template_for(preload: tuple[str, ...], env: Changes) -> Template:
    """A user's modules and variables get a template of their own, and so affect no other child."""
    global _latest
    if not preload and not env:
        return plain_template
    template = _latest
    if template.key != (preload, env, sys.path):
        _latest = template = Template(preload, env)
    return template


@functools.cache
def _register_fork_hook() -> None:
    os.register_at_fork(after_in_child=_forget_templates)


def _forget_templates() -> None:
    for template in _templates:
        template.forget()
