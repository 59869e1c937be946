"""`breakpoint()` in a rank, whose standard input is closed and whose output is relayed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from typing import Any

_NO_TERMINAL = (
    "A debugger cannot read a rank's standard input. Use breakpoint(), with runtime='local' and "
    "an owner whose standard input is a terminal, or attach a remote debugger.\n"
)


def lend_terminal_to_breakpoints(label: str) -> None:
    """Call it while descriptor 0 is still the owner's."""
    if sys.breakpointhook is sys.__breakpointhook__:
        with contextlib.suppress(OSError):
            sys.breakpointhook = functools.partial(_break, label, os.ttyname(0))


def advice_for_debugger() -> str:
    """For one that has quit. If it had the terminal, the user told it to."""
    return "" if _debugger.cache_info().currsize else _NO_TERMINAL


def _break(label: str, terminal: str, *args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT", "").strip() not in ("", "pdb.set_trace"):
        return sys.__breakpointhook__(*args, **kwargs)
    debugger = _debugger(label, terminal)
    if header := kwargs.get("header"):
        debugger.message(header)
    return debugger.set_trace(inspect.stack(0)[1].frame)


@functools.cache
def _debugger(label: str, terminal: str) -> Any:
    import fcntl
    import pdb

    # It is not this session's controlling terminal, so job control lets the rank read it.
    fd = os.open(terminal, os.O_RDWR | os.O_NOCTTY)
    commands, screen = (open(fd, mode, 1, closefd=False) for mode in "rw")  # noqa: SIM115

    class Debugger(pdb.Pdb):
        def interaction(self, *args: Any) -> None:
            """Ranks take turns at the terminal."""
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                super().interaction(*args)
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)

    debugger = Debugger(stdin=commands, stdout=screen, nosigint=True)
    debugger.prompt = f"[{label}] (Pdb) "
    return debugger
