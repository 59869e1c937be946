"""What the ranks of a Ray launch reserve, and what a cluster lacks for that."""

from __future__ import annotations

import math
import numbers

from ..engine import Plan
from ..tensors import _accelerator_type as accelerator_type, _kind_of as kind_of
from ._extra import import_ray


def needs_of(plan: Plan, num_cpus: float | None, num_gpus: float | None) -> dict[str, float]:
    """One rank's resources. As in a local launch, ranks take GPUs if there is one for each."""
    ray = import_ray()
    for name, amount in (("num_cpus", num_cpus), ("num_gpus", num_gpus)):
        if amount is not None and not (isinstance(amount, numbers.Real) and 0 <= amount < math.inf):
            raise ValueError(f"{name} must be a number from 0 up, not {amount!r}")
    kinds = {None if device is None else kind_of(device) for device in plan.devices}
    if not ray.is_initialized():
        ray.init()  # as any other call to Ray would
    if num_gpus is None:
        enough = accelerator_type() and ray.cluster_resources().get("GPU", 0) >= plan.world_size
        num_gpus = bool(enough if kinds == {None} else kinds - {None, "cpu", "meta"})
    amounts = {"CPU": (plan.threads or 1) if num_cpus is None else num_cpus, "GPU": num_gpus}
    # A placement group refuses an empty bundle.
    return {kind: float(n) for kind, n in amounts.items() if n} or {"memory": 1.0}


def by_node(nodes: list[str]) -> list[int]:
    """The bundles, each node's together. Ray itself promises no order."""
    return sorted(range(len(nodes)), key=lambda bundle: nodes.index(nodes[bundle]))


def could_ever_fit(needs: dict[str, float], ranks: int) -> bool:
    room = (min(int(node.get(k, 0) / n + 1e-6) for k, n in needs.items()) for node in _nodes())
    return sum(room) >= ranks


def shortage(needs: dict[str, float], ranks: int) -> str:
    nodes, free = _nodes(), import_ray().available_resources()
    return "; ".join(
        f"{ranks} x {amount:g} {kind} are needed, and the cluster has "
        f"{sum(node.get(kind, 0) for node in nodes):g} ({free.get(kind, 0):g} free, at most "
        f"{max(node.get(kind, 0) for node in nodes):g} on one node)"
        for kind, amount in needs.items()
    )


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in import_ray().nodes() if node["Alive"]]
