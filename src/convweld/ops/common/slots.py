"""One launch for several small jobs of a kind. Its arguments are tuples, with a slot for each job."""

from collections.abc import Sequence
from typing import TypeVar

SLOTS = 16
# Triton compiles anew for each number in a tuple that is no multiple of 16, so sizes are passed times this.
SIZE_FACTOR = 16
LARGEST_SIZE = 2**31 // SIZE_FACTOR - 1
Item = TypeVar("Item")


def in_slot(role: str, slot: int) -> str:
    return f"{role}{slot}"


def roles(role: str, jobs: int) -> tuple[str, ...]:
    return tuple(in_slot(role, slot) for slot in range(jobs))


def filled(items: Sequence[Item]) -> tuple[Item, ...]:
    """Slots that are left over repeat the last job, so that one compiled kernel serves any number."""
    return (*items, *[items[-1]] * (SLOTS - len(items)))


def sizes(counts: Sequence[int]) -> tuple[int, ...]:
    return filled([count * SIZE_FACTOR for count in counts])
