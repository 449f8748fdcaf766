"""The description of a Gram layer."""

from dataclasses import dataclass

import torch

from convweld.ops.common.sizes import ceil_div
from convweld.ops.conv.problem import AroundConv, ConvProblem
from convweld.ops.elementwise.activations import MASKED
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.memory import Form, table_form

BLOCK = 32  # filters, and channels, in a tile of the small products


@dataclass(frozen=True)
class GramProblem(AroundConv):
    conv: ConvProblem
    norm: NormProblem

    @property
    def spread(self) -> Form:
        """What the moments leave for backward: W Σ, and the input's mean."""
        return table_form(self.filters + 1, self.channels)

    @property
    def lost(self) -> Form:
        """For each tile of filters, whether its moments had to be taken again."""
        return table_form(ceil_div(self.filters, BLOCK), dtype=torch.int32)

    @property
    def is_smooth(self) -> bool:
        """Whether backward needs the activation's input, and not only a mask."""
        return self.norm.tail.after.name not in (*MASKED, "none")
