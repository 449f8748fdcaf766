"""The settings of a layer norm over channels, and a description of its passes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.ops.common.rows import rows_of
from convweld.ops.elementwise.activations import Activation
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, table_form


class LayerNorm(NamedTuple):
    widens: bool = False  # the output is in float32, as autocast has it on a GPU
    act: Activation = Activation()


@dataclass(frozen=True)
class LayerNormProblem:
    """act(weight · normalize(y + conv_bias) + bias), on dense channels-last maps."""

    device: Device
    dtype: torch.dtype  # of y
    shape: tuple[int, ...]
    act: Activation

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def statistics(self) -> Form:
        """Each pixel's mean, and the inverse of its deviation."""
        return table_form(2, rows_of(self.shape))
