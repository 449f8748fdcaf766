"""Planning for a GPU without running on it, so that its kernels can be compiled anywhere.

Inside `planning_for`, the meta device stands for that GPU, and launches are listed instead of made.
"""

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
class Listing:
    device: Device
    launches: list[tuple[Any, tuple[Any, ...]]] = field(default_factory=list)  # each Launch, with its call's arguments


_current: ContextVar[Listing | None] = ContextVar("convweld_listing", default=None)
current_listing = _current.get


@contextmanager
def planning_for(device: Device) -> Iterator[Listing]:
    # Plan keys hold the torch device, and "meta" changes its meaning at both ends.
    plans.cache.clear()
    listing = Listing(device)
    token = _current.set(listing)
    try:
        yield listing
    finally:
        _current.reset(token)
        plans.cache.clear()
