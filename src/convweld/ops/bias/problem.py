"""A description of `act(y + bias + residual)`."""

from dataclasses import dataclass

import torch

from convweld.ops.common.rows import Place, rows_of
from convweld.ops.common.tensors import Shape
from convweld.ops.elementwise.activations import MASKED, Activation
from convweld.ops.phases.problem import Phases
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, table_form


@dataclass(frozen=True)
class BiasProblem:
    """y and its gradient may have channels past the output's, as padding; or hold its pixels as phases. The residual
    is dense."""

    device: Device
    dtype: torch.dtype
    shape: Shape
    act: Activation
    y_shape: Shape
    out: Place  # of the output; in backward, of its gradient
    phases: Phases | None = None

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def rows(self) -> int:
        """Of y, where each phase is one."""
        return rows_of(self.y_shape) * (self.phases.per_pixel if self.phases else 1)

    @property
    def y_channels(self) -> int:
        return self.shape[1] if self.phases else self.y_shape[1]

    @property
    def keeps_mask(self) -> bool:
        """Whether a bit an element tells backward all that it needs. Other activations read their operands again."""
        return self.act.name in MASKED

    @property
    def mask(self) -> Form:
        return table_form(self.rows, (self.y_channels + 31) // 32 * 4, dtype=torch.uint8)
