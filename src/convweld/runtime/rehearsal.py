"""Plan for a device without running on it: ops take meta tensors, and their launches are listed instead of made."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from convweld.runtime import plans

if TYPE_CHECKING:
    from convweld.runtime.device import Device


@dataclass(frozen=True)
class Rehearsal:
    device: Device
    launches: list[tuple[Any, tuple[Any, ...]]] = field(default_factory=list)  # each Launch, with its call's arguments


_current: ContextVar[Rehearsal | None] = ContextVar("convweld_rehearsal", default=None)
current = _current.get


@contextmanager
def listing(device: Device) -> Iterator[Rehearsal]:
    """Inside, launches that have never run are listed. For plans that are in no cache."""
    rehearsal = Rehearsal(device)
    token = _current.set(rehearsal)
    try:
        yield rehearsal
    finally:
        _current.reset(token)


@contextmanager
def rehearse(device: Device) -> Iterator[Rehearsal]:
    """Inside, the meta device stands for `device`."""
    # Plan keys hold the torch device, and "meta" changes its meaning at both ends.
    plans.cache.clear()
    try:
        with listing(device) as rehearsal:
            yield rehearsal
    finally:
        plans.cache.clear()
