"""The second step of every weight and bias gradient: adding up the programs' partial sums."""

import torch
from torch import Tensor

from convweld.ops.common.sizes import ceil_div
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.kernels.partials import depthwise_add_parts
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.launcher import Launch


class Partials:
    def __init__(self, problem: DepthwiseProblem, parts: int, *, weight: bool, bias: bool) -> None:
        self._problem, self._weight, self._bias = problem, weight, bias
        filters, taps = problem.weight[0], problem.taps if weight else 0
        self.slots = configs.slots(taps)
        self._shape = (parts, filters, self.slots)
        block_parts = 16 if parts <= 32 else 256
        block_slots = 4096 // block_parts
        self._add = Launch(
            depthwise_add_parts,
            problem.device,
            (ceil_div(filters * self.slots, block_slots),),
            parts=parts,
            channels=filters,
            channel_stride=problem.weight_strides[0],
            row_stride=problem.weight_strides[2],
            column_stride=problem.weight_strides[3],
            TAPS=taps,
            ROW_TAPS=problem.weight[3],
            SLOTS=self.slots,
            BLOCK_PARTS=block_parts,
            BLOCK_SLOTS=block_slots,
            num_warps=problem.device.warps(256),
        )

    def allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self._shape, dtype=torch.float32)

    def add(self, partial: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the weight and of the bias."""
        problem, dw, db = self._problem, None, None
        if self._weight:
            dw = partial.new_empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype)
        if self._bias:
            db = partial.new_empty(problem.weight[0], dtype=problem.bias_dtype)
        self._add(partial, dw, db)
        return dw, db
