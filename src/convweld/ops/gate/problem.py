"""A gate's tensors and settings for one call, and its description."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation, NormProblem
from convweld.runtime.device import Device


class Gate(NamedTuple):
    """Two 1×1 convolutions on a map's mean, each with an activation. The result scales the map."""

    reduce_weight: Tensor
    reduce_bias: Tensor | None
    expand_weight: Tensor
    expand_bias: Tensor | None
    act: Activation
    squash: Activation


class Table(NamedTuple):
    """Where each of the small network's values starts in a sample's row. The mean starts at 0."""

    reduced: int
    hidden: int
    logits: int
    factors: int
    pitch: int


@dataclass(frozen=True)
class GateProblem:
    norm: NormProblem
    hidden: int
    act: Activation
    squash: Activation
    tf32: bool  # the small products may round their operands to ten bits

    @property
    def device(self) -> Device:
        return self.norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.dtype

    @property
    def layout(self) -> str:
        return self.norm.layout

    @property
    def table(self) -> Table:
        wide, narrow = ((count + 7) // 8 * 8 for count in (self.norm.channels, self.hidden))
        return Table(wide, wide + narrow, wide + 2 * narrow, 2 * wide + 2 * narrow, 3 * wide + 2 * narrow)
