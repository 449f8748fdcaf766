"""A description of `act(y + bias + residual)`."""

from dataclasses import dataclass

import torch

from convweld.ops.common.rows import Place, rows_of
from convweld.ops.common.tensors import Shape
from convweld.ops.elementwise.activations import MASKED, Activation
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, table_form


@dataclass(frozen=True)
class BiasProblem:
    """y and its gradient have `y_channels`, of which those past the output's are padding. The residual is dense."""

    device: Device
    dtype: torch.dtype
    shape: Shape
    act: Activation
    y_channels: int
    out: Place  # of the output; in backward, of its gradient

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def keeps_mask(self) -> bool:
        """Whether a bit an element tells backward all that it needs. Other activations read their operands again."""
        return self.act.name in MASKED

    @property
    def mask(self) -> Form:
        return table_form(rows_of(self.shape), (self.y_channels + 31) // 32 * 4, dtype=torch.uint8)
