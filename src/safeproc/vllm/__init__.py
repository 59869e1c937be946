"""vLLM's workers as safeproc's ranks: `--distributed-executor-backend safeproc.vllm.Executor`.

Importing this imports vLLM. It uses only the public names of the rest of safeproc.
"""

from ._version import check_version

check_version()

from ._executor import Executor, RayExecutor  # noqa: E402

__all__ = ["Executor", "RayExecutor"]
