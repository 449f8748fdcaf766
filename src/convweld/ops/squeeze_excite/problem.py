"""The description of a gate: two 1×1 convolutions on a map's mean, whose result scales the map."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.ops.elementwise.activations import Activation
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, table_form

GATE_PARAMETERS = ("reduce_weight", "reduce_bias", "expand_weight", "expand_bias")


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
    def values(self) -> Form:
        return table_form(self.norm.shape[0], self.table.pitch)

    @property
    def table(self) -> Table:
        wide, narrow = ((count + 7) // 8 * 8 for count in (self.norm.channels, self.hidden))
        return Table(wide, wide + narrow, wide + 2 * narrow, 2 * wide + 2 * narrow, 3 * wide + 2 * narrow)
