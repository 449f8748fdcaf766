"""The cache that lets a repeated call plan nothing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from convweld.runtime import settings
from convweld.runtime.torch_compat import TensorGuards

Plan = TypeVar("Plan")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    size: int
    capacity: int


class PlanCache:
    """A thread-safe map that drops its least recently used plan when full. Plans hold no device memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._plans: OrderedDict[Hashable, Any] = OrderedDict()
        self._shortcuts: dict[Hashable, tuple[Callable[..., bool], Any]] = {}
        self._lock = threading.Lock()
        self._hits = self._misses = 0

    def get(self, build: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """`build(*arguments)`, made once. The key is the function, its arguments and the settings in force."""
        key = (build, arguments, settings.fingerprint())
        # A hit takes no lock: each step is atomic, and a plan evicted between them is still a good plan.
        plan = self._plans.get(key)
        if plan is not None:
            self._hits += 1
            try:  # noqa: SIM105 (contextlib.suppress would double the cost of a hit)
                self._plans.move_to_end(key)
            except KeyError:
                pass
            return plan
        plan = build(*arguments)
        with self._lock:
            self._misses += 1
            plan = self._plans.setdefault(key, plan)
            while len(self._plans) > self._capacity:
                self._plans.popitem(last=False)
        return plan

    def recall(self, hint: Hashable, tensors: Sequence[Tensor]) -> Any:
        """The plan last remembered with this hint, if its tensors were like these; else None.

        Describing two dozen tensors in Python costs as much as launching half a dozen kernels.
        """
        found = self._shortcuts.get((hint, settings.fingerprint()))
        if found is None or not found[0](*tensors):
            return None
        self._hits += 1
        return found[1]

    def remember(self, hint: Hashable, tensors: Sequence[Tensor], plan: Any) -> None:
        """The hint holds all that the plan depends on, the tensors aside."""
        if TensorGuards is not None:
            if len(self._shortcuts) >= self._capacity:
                self._shortcuts.clear()
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._shortcuts[hint, settings.fingerprint()] = guards.check, plan

    def plans(self) -> list[Any]:
        return list(self._plans.copy().values())

    def info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, len(self._plans), self._capacity)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self._shortcuts.clear()
            self._hits = self._misses = 0


cache = PlanCache(capacity=4096)
