"""One pass of softmax, log_softmax or logsumexp, and its reduction to the few sizes and strides that kernels take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.runtime.device import Device

OPS = ("softmax", "log_softmax", "logsumexp")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Ints = tuple[int, ...]


class Operand(NamedTuple):
    strides: Ints  # one for each of the input's dimensions; 0 along the axes if it has one value a row
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


@dataclass(frozen=True)
class Problem:
    """A row is the set of elements that are normalized together, whichever way it lies in memory.

    Forward maps `source` to `result`. Backward maps `grad` and `source` (the output that forward saved, or
    logsumexp's input) to `result`.
    """

    op: str
    shape: Ints
    axes: Ints
    dtype: torch.dtype  # of the forward's output
    device: Device
    source: Operand
    result: Operand
    result_shape: Ints
    grad: Operand | None = None
    keeps_exact: bool = False  # logsumexp also returns its value before rounding, for backward

    layout = "strided"

    @property
    def backward(self) -> bool:
        return self.grad is not None

    @property
    def reduces(self) -> bool:
        """Whether the result has one value a row."""
        return self.op == "logsumexp" and not self.backward

    @property
    def result_strides(self) -> Ints:
        if self.reduces:
            return dense_strides(self.result_shape, range(len(self.result_shape)))
        return self.result.strides

    @property
    def whole_operands(self) -> dict[str, Operand]:
        """The operands that have the input's shape, by name."""
        found = {"source": self.source}
        if not self.reduces:
            found["result"] = self.result
        if self.grad is not None and self.op != "logsumexp":
            found["grad"] = self.grad
        return found


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic."""
    return torch.promote_types(dtype, torch.float32)


def dense_strides(shape: Ints, order: Sequence[int]) -> Ints:
    """Strides that pack the dimensions in `order`, outermost first. Those left out get 0."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def other_dims(rank: int, axes: Ints) -> Ints:
    return tuple(dim for dim in range(rank) if dim not in axes)


def reduced_shape(shape: Ints, axes: Ints, keepdim: bool) -> Ints:
    return tuple(1 if dim in axes else size for dim, size in enumerate(shape) if keepdim or dim not in axes)


class Strides(NamedTuple):
    outer: int
    inner: int
    fold: int
    step: int


@dataclass(frozen=True)
class Geometry:
    """Element p of row r is at (r // inner)·outer + (r % inner)·inner + (p // span)·fold + (p % span)·step."""

    rows: int
    inner: int
    length: int
    span: int
    strides: dict[str, Strides]  # by operand


def _merged(shape: Ints, dims: Ints, operands: list[Operand]) -> list[tuple[int, Ints]]:
    """The fewest (size, stride in each operand) that walk these dimensions, outermost in the first operand first."""
    groups: list[tuple[int, Ints]] = []
    for dim in sorted((dim for dim in dims if shape[dim] > 1), key=lambda dim: -operands[0].strides[dim]):
        size, strides = shape[dim], tuple(operand.strides[dim] for operand in operands)
        if groups and groups[-1][1] == tuple(size * stride for stride in strides):
            size *= groups.pop()[0]
        groups.append((size, strides))
    return groups


def geometry(problem: Problem) -> Geometry | None:
    """None if the rows, or the elements of a row, take more than two strides to walk."""
    named = {"source": problem.source, "result": problem.result, "grad": problem.grad or problem.source}
    operands = list(named.values())
    across = _merged(problem.shape, other_dims(len(problem.shape), problem.axes), operands)
    along = _merged(problem.shape, problem.axes, operands)
    if len(across) > 2 or len(along) > 2:
        return None
    whole = [index for index, name in enumerate(named) if name in problem.whole_operands]
    across.sort(key=lambda group: any(group[1][index] == 1 for index in whole))  # neighbouring rows go innermost
    absent = [(1, (0, 0, 0))] * 2
    groups = (absent + across)[-2:] + (absent + along)[-2:]
    sizes = [size for size, _ in groups]
    strides = {name: Strides(*(found[index] for _, found in groups)) for index, name in enumerate(named)}
    return Geometry(math.prod(sizes[:2]), sizes[1], math.prod(sizes[2:]), sizes[3], strides)
