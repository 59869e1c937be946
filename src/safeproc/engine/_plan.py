"""The checked arguments of `launch`, which every rank gets a copy of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Environment = Mapping[str, "str | None"]


@dataclasses.dataclass
class Plan:
    """Each list has an entry for each rank."""

    name: str
    marks_output: bool  # the user gave the name, so it stands before each line
    world_size: int
    seed: int | None
    devices: list[Any]
    threads: int | None
    cpus: list[list[int]] | str | None
    env: list[Environment]
    preload: tuple[str, ...]
    process_group: bool
    max_concurrency: int
    start_timeout: float
    max_restarts: int
    max_queued_bytes: int

    @property
    def hides_devices(self) -> bool:
        return any(name.endswith("_VISIBLE_DEVICES") for env in self.env for name in env)

    def label(self, rank: int) -> str:
        return f"{self.name} rank {rank}" if self.marks_output else f"rank {rank}"


class Recipe(NamedTuple):
    """How a rank makes its engine."""

    initializer: Callable[[], object] | None
    engine: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
