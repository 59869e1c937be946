"""Internal: the handles, the supervision of ranks, the step loop, and the local runtime."""

import sys

from . import _records
from ._arguments import (
    check_function,
    checked_cpus,
    checked_env,
    checked_name,
    checked_preload,
    checked_process_group,
)
from ._bodies import to_body
from ._handles import EngineGroup, EngineHandle
from ._link import Link
from ._local import LocalRuntime
from ._plan import Plan, Recipe
from ._protocol import INLINE_LIMIT, Body
from ._records import Health, Stats
from ._request import Request, batched
from ._runtime import Death, Runtime, Watcher
from ._server import Server
from ._setup import Peers, pin_cpus
from ._start import start_engines

__all__ = [
    "INLINE_LIMIT",
    "Body",
    "Death",
    "EngineGroup",
    "EngineHandle",
    "Health",
    "Link",
    "LocalRuntime",
    "Peers",
    "Plan",
    "Recipe",
    "Request",
    "Runtime",
    "Server",
    "Stats",
    "Watcher",
    "batched",
    "check_function",
    "checked_cpus",
    "checked_env",
    "checked_name",
    "checked_preload",
    "checked_process_group",
    "pin_cpus",
    "start_engines",
    "to_body",
]

# A stored frame that holds a `Health` may name this module as its home.
sys.modules[f"{__name__}._ledger"] = _records
