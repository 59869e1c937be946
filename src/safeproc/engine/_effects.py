"""What the supervisor asks its driver to do."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from ._call import Call, Outcome
from ._protocol import Command


class Effect(msgspec.Struct):
    pass


class Send(Effect):
    ranks: Sequence[int]
    command: Command


class Admit(Effect):
    """There is room for a call that waited. Copy its arguments, and call `admit` again."""

    call: Call


class Deliver(Effect):
    call: Call
    outcome: Outcome


class DumpStacks(Effect):
    """Report `stacks_dumped`."""

    ranks: Sequence[int]


class Restart(Effect):
    """End the ranks, and start new ones. Later commands are for those."""

    leases: object  # of arguments that the old ranks may read until they are gone


class RunOnRestart(Effect):
    """Run the user's hook, and report `restored`."""

    generation: int


class ReportFailure(Effect):
    error: BaseException


class Log(Effect):
    level: int
    text: str


class LogSlowStart(Effect):
    ranks: Sequence[int]
    seconds: float


class Stop(Effect):
    """End the ranks for good, and report `stopped`."""

    leases: object
    graceful: bool  # they may exit by themselves until `close_by`
