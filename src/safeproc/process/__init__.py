"""Internal: the fork guard, the ways to start a child, its lifeline and its stacks.

Importing this loads no torch.
"""

from ._by_value import ByValuePickler
from ._child import Child, describe_exit
from ._cpus import cpu_share, pin_to
from ._descriptors import receive_descriptors, send_descriptors
from ._environment import read_at_start, update_environment
from ._finalizers import Descriptor, when_gone
from ._guard import fork_guard, install_fork_guard, is_pinned
from ._hazards import Hazard, fork_hazards
from ._helper import never_started
from ._host import missing_features
from ._launchers import forget_launcher, launcher_variable
from ._lifeline import tie_forks_to_this_process
from ._openmp import can_release, loaded_pools, openmp_runtimes
from ._portable import copy_exception, reduce_portably
from ._proc import birth_time, has_ended, is_stopped
from ._seeding import (
    accelerator_module,
    checked_seed,
    children_state,
    seed_accelerators,
    seed_generator,
    seed_globals,
    set_children_state,
)
from ._settings import log_levels, loggers, set_log_levels
from ._sigterm import leave_a_jobs_sigterm_to_the_owner
from ._stacks import StackFile, die_of, write_stacks_to
from ._start import METHODS, checked_method, choose_method, start
from ._system import (
    TRIMMER_THREAD,
    cpu_quota,
    libc,
    memory_file,
    require_linux,
    reserve_standard_streams,
    set_title,
    usable_cpus,
    usable_memory,
)
from ._template import template_for

__all__ = [
    "METHODS",
    "TRIMMER_THREAD",
    "ByValuePickler",
    "Child",
    "Descriptor",
    "Hazard",
    "StackFile",
    "accelerator_module",
    "birth_time",
    "can_release",
    "checked_method",
    "checked_seed",
    "children_state",
    "choose_method",
    "copy_exception",
    "cpu_quota",
    "cpu_share",
    "describe_exit",
    "die_of",
    "forget_launcher",
    "fork_guard",
    "fork_hazards",
    "has_ended",
    "install_fork_guard",
    "is_pinned",
    "is_stopped",
    "launcher_variable",
    "leave_a_jobs_sigterm_to_the_owner",
    "libc",
    "loaded_pools",
    "log_levels",
    "loggers",
    "memory_file",
    "missing_features",
    "never_started",
    "openmp_runtimes",
    "pin_to",
    "read_at_start",
    "receive_descriptors",
    "reduce_portably",
    "require_linux",
    "reserve_standard_streams",
    "seed_accelerators",
    "seed_generator",
    "seed_globals",
    "send_descriptors",
    "set_children_state",
    "set_log_levels",
    "set_title",
    "start",
    "template_for",
    "tie_forks_to_this_process",
    "update_environment",
    "usable_cpus",
    "usable_memory",
    "when_gone",
    "write_stacks_to",
]
