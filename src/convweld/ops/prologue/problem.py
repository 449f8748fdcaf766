"""The description of a layer with a prologue."""

from dataclasses import dataclass

import torch

from convweld.ops.conv.problem import ConvProblem
from convweld.ops.norm.problem import NormProblem
from convweld.ops.squeeze_excite.problem import GateProblem
from convweld.runtime.device import Device


@dataclass(frozen=True)
class PrologueProblem:
    norm: NormProblem  # its pitches are those of y, and in backward of y's gradient
    conv: ConvProblem
    gate: GateProblem | None = None  # between the two

    @property
    def device(self) -> Device:
        return self.conv.device

    @property
    def dtype(self) -> torch.dtype:
        return self.conv.dtype

    @property
    def layout(self) -> str:
        return self.conv.layout

    @property
    def channels(self) -> int:
        return self.conv.input[1]

    @property
    def filters(self) -> int:
        return self.conv.weight[0]

    @property
    def segments(self) -> int:
        """The runs of rows that share their factors."""
        return self.norm.shape[0] if self.gate else 1
