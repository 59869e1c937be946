"""A process's place in a job, as torchrun, MPI and SLURM write it into the environment."""

from __future__ import annotations

import os
import re
from typing import TypeVar

T = TypeVar("T")

# As torchrun, Open MPI and MPICH name them. `_srun_place` has SLURM's.
_VARIABLES = {
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "world_size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "siblings": ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "threads": ("OMP_NUM_THREADS",),
}
# These place a process in its launcher's job, and would mislead the ranks that it starts in turn.
_LAUNCHERS_OWN = (
    *("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"),
)


def launcher_variable(meaning: str, default: T, of: tuple[int, int] | None = None) -> int | T:
    """`of` is a rank and world size. srun's task may have started other ranks than itself."""
    for name in _VARIABLES[meaning]:
        if text := os.environ.get(name, "").strip():
            number = text.partition(",")[0].strip()  # OpenMP allows one for each level of nesting
            if not number.isdecimal():
                raise ValueError(f"the variable {name} must be a whole number, not {text!r}")
            return int(number)
    task = _srun_place()
    is_ours = of in (None, (task.get("rank"), task.get("world_size")))
    return task.get(meaning, default) if is_ours else default


def _srun_place() -> dict[str, int]:
    """A batch script has most of these variables too, but no step, and is one process."""
    env = {name: value.strip() for name, value in os.environ.items() if name.startswith("SLURM_")}
    if not (env.get("SLURM_STEP_NUM_TASKS") and env.get("SLURM_PROCID")):
        return {}
    names = {"rank": "PROCID", "world_size": "STEP_NUM_TASKS", "local_rank": "LOCALID"}
    try:
        place = {key: int(env[f"SLURM_{n}"]) for key, n in names.items() if f"SLURM_{n}" in env}
        node = int(env.get("SLURM_NODEID", 0))
    except ValueError as error:
        raise ValueError(f"a variable of SLURM's must be a whole number: {error}") from None
    # "4(x2),3" means two nodes with 4 tasks each, and then one with 3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for tasks, nodes in runs:
        if (node := node - int(nodes or 1)) < 0:
            return place | {"siblings": int(tasks)}
    return place


def forget_launcher() -> None:
    """In a rank of `launch`, whose owner may be another launcher's worker."""
    names = [name for name in os.environ if name.startswith(_LAUNCHERS_OWN)]
    if "TORCHELASTIC_RUN_ID" in names:  # its store is at this address
        names += "MASTER_ADDR", "MASTER_PORT"
    for name in names:
        os.environ.pop(name, None)
