"""The back-end override and the recording in force on this thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from convweld.runtime.errors import InputError

BACKENDS = ("triton", "vendor", "reference")


@dataclass(frozen=True)
class Call:
    """One stage that ran."""

    op: str
    direction: str  # "forward" or "backward"
    backend: str
    kernel: str
    reason: str = ""  # why a back end earlier in BACKENDS did not run it, if the choice was automatic
    node: str = field(default="", compare=False, repr=False)  # the value that it works for, by which `explain` sorts


class Context(NamedTuple):
    """Backward runs on another thread, so a forward keeps this value for it."""

    backend: str | None = None
    recordings: tuple[list[Call], ...] = ()
    replayed: bool = False  # the work goes into a CUDA graph, so its cost to the host does not count

    def note(self, *calls: Call) -> None:
        for recording in self.recordings:
            recording.extend(calls)


class _State(threading.local):
    def __init__(self) -> None:
        self.context = Context()  # not a class attribute, which torch.compile 2.11 would read in its place


state = _State()


@contextmanager
def entered(context: Context) -> Iterator[None]:
    outer, state.context = state.context, context
    try:
        yield
    finally:
        state.context = outer


@contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Run ops on the named back end: "triton", "vendor" or "reference". None brings back the automatic choice."""
    if name is not None and name not in BACKENDS:
        raise InputError(f"backend: expected one of {', '.join(BACKENDS)} or None, got {name!r}")
    with entered(state.context._replace(backend=name)):
        yield


@contextmanager
def record() -> Iterator[list[Call]]:
    """Yield a list that receives every stage run by a forward inside the block, and later by its backward."""
    calls: list[Call] = []
    with entered(state.context._replace(recordings=(*state.context.recordings, calls))):
        yield calls
