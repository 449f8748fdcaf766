"""One model of the coverage sweep."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

BATCH = 3
SIDE = 64
# By the start of a name: models that take one size only, or none as small as ours.
_OWN_SIDES = {
    "inception": 139, "vit_": 224, "maxvit": 224, "levit": 224, "pnasnet": 139, "efficientvit_m": 224, "pan-": 128,
    "rtdetr": 128,
}  # fmt: skip


class Subject(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    outputs: Callable[[nn.Module, Tensor], Any] = lambda model, images: model(images)
    sample: tuple[int, ...] | None = None  # one sample's shape; by default, an image's

    @property
    def shape(self) -> tuple[int, ...]:
        short_name = self.name.rpartition("/")[2]
        side = next((side for prefix, side in _OWN_SIDES.items() if short_name.startswith(prefix)), SIDE)
        return (BATCH, *(self.sample or (3, side, side)))
