"""Ray: a setup hook, an actor mixin, process groups over actors, and exact payloads.

Ray imports this before it assigns devices, so it loads neither torch nor Ray.
"""

from typing import Any

from ._connect import connect
from ._hook import runtime_env, setup_hook
from ._members import group
from ._mixin import SafeActorMixin
from ._payloads import pack

__all__ = ["SafeActorMixin", "connect", "group", "pack", "runtime_env", "setup_hook"]


def _ray_runtime(*arguments: Any) -> Any:
    """For `launch`. Only this loads Ray."""
    from ._runtime import RayRuntime

    return RayRuntime(*arguments)
