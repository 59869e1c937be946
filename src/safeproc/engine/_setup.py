"""What a rank of any runtime does to itself before its engine is built."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch.distributed as dist

from ..broadcast import _new_group as new_group
from ..process import cpu_share, pin_to
from ._plan import Plan


@dataclasses.dataclass
class Peers:
    """The other ranks of the launch. A lone rank has no store."""

    rank: int
    world_size: int
    on_host: int  # how many of the ranks, this one included
    store: Any = None
    address: str | None = None  # at which gloo listens

    def group_for_batches(self, names: list[str]) -> Any:
        """The steps' own group, since the engine's may be absent or in use on another thread."""
        if self.store is None:
            return None
        own = ", ".join(names)
        self.store.set(f"batched/{self.rank}", f"[{own}]")
        if not names:
            return None
        each = [self.store.get(f"batched/{rank}").decode() for rank in range(self.world_size)]
        if len(set(each)) > 1:
            raise TypeError(f"all ranks need the same batched methods, not {' and '.join(each)}")
        store = dist.PrefixStore("batches", self.store)  # type: ignore[attr-defined]
        return new_group(store, self.rank, self.world_size, self.address, False, math.inf)


def pin_cpus(plan: Plan, rank: int, local_rank: int, on_host: int) -> int | None:
    """Gives the size of the rank's CPU set, if the launch asks for one."""
    if plan.cpus is None:
        return None
    cpus = cpu_share(local_rank, on_host) if isinstance(plan.cpus, str) else plan.cpus[rank]
    pin_to(cpus)
    return len(cpus)
