"""The description of a layer with a prologue."""

from dataclasses import dataclass

from convweld.ops.conv.problem import AroundConv, ConvProblem
from convweld.ops.norm.problem import NormProblem
from convweld.ops.squeeze_excite.problem import GateProblem


@dataclass(frozen=True)
class PrologueProblem(AroundConv):
    norm: NormProblem  # its pitches are those of y, and in backward of y's gradient
    conv: ConvProblem
    gate: GateProblem | None = None  # between the two

    @property
    def segments(self) -> int:
        """The runs of rows that share their factors."""
        return self.norm.shape[0] if self.gate else 1
