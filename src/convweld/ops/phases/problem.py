"""How phases lie in the large map, and the weights that make them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convweld.ops.elementwise.passes import CopyProblem


class Phases(NamedTuple):
    """Along an axis, phase t of pixel j is pixel `j · factor + t − margin` of the large map, if there is one.

    The phases follow each other along the channels, in the order of their pixels.
    """

    factors: tuple[int, ...]
    margin: int = 0

    @property
    def per_pixel(self) -> int:
        return math.prod(self.factors)


# A 3×3 window over pixels that were each repeated 2×2 meets only 2×2 different ones: four ninths of the products.
AFTER_UPSAMPLING = Phases((2, 2), margin=1)


@dataclass(frozen=True)
class WeightsProblem(CopyProblem):
    phases: Phases
