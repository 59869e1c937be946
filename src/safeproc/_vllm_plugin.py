"""A plugin that vLLM loads before it reads its command line, whichever executor is used.

vLLM allows pipeline parallelism if the flag's value has `supports_pp`, and never looks up the class
that the value names. So the plugin gives that attribute to safeproc's own names in `sys.argv`.
"""

from __future__ import annotations

import sys
from multiprocessing import resource_tracker

_FLAG = "--distributed-executor-backend"
_EXECUTORS = ("safeproc.vllm.Executor", "safeproc.vllm.RayExecutor")


class _ExecutorName(str):
    supports_pp = True

    def __str__(self) -> str:
        return self  # argparse converts the value with `str`


def register() -> None:
    for index, word in reversed([*enumerate(sys.argv)]):
        flag, _, name = word.rpartition("=")
        if name in _EXECUTORS and flag.replace("_", "-") in ("", _FLAG):
            sys.argv[index : index + 1] = filter(None, [flag, _ExecutorName(name)])
            # vLLM ends by killing all below the front end, so only a tracker here can free the
            # shared memory that its workers have named.
            resource_tracker.ensure_running()
