"""The deadlines of calls, at a cost that does not grow with their number."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from ._call import NEVER, Call


class Deadlines:
    """A deadline that has moved or gone stays in the heap, and is skipped when it comes up."""

    def __init__(self) -> None:
        self._calls: dict[int, Call] = {}
        self._heap: list[tuple[float, int]] = []

    def set(self, call: Call, deadline: float) -> None:
        call.deadline = deadline
        if deadline == NEVER:
            self._calls.pop(call.id, None)
            return
        self._calls[call.id] = call
        heapq.heappush(self._heap, (deadline, call.id))
        if len(self._heap) > 2 * len(self._calls) + 1000:
            self._heap = sorted((each.deadline, each.id) for each in self._calls.values())

    def earliest(self) -> float:
        heap = self._heap
        while heap:
            deadline, id = heap[0]
            if id in self._calls and self._calls[id].deadline == deadline:
                return deadline
            heapq.heappop(heap)
        return NEVER

    def pop_due(self, now: float) -> Iterator[Call]:
        while self.earliest() <= now:
            yield self._calls.pop(heapq.heappop(self._heap)[1])
