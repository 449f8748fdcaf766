"""The description of a folded layer."""

from dataclasses import dataclass, replace

import torch

from convweld.ops.batch_norm.problem import NormProblem
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.device import Device


@dataclass(frozen=True)
class FoldProblem:
    conv: ConvProblem
    norm: NormProblem
    batch_statistics: bool
    keeps_mask: bool = True  # false if the next layer reads the mask off its own input
    paired: bool = False  # a folded shortcut's product runs in the same kernel

    @property
    def with_epilogue(self) -> ConvProblem:
        norm = self.norm if self.keeps_mask else replace(self.norm, differentiable=False)
        return replace(self.conv, moments=False, epilogue=norm)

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
