"""Several weights' copies, each reduced to a batch of matrices that are transposed."""

import math
from dataclasses import dataclass

import torch

from convweld.ops.common import slots
from convweld.ops.layout.problem import Axis, Matrices, matrices
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, has_strides

_MOST_TAPS = 128  # which one program walks


@dataclass(frozen=True)
class CastsProblem:
    """All sources have one dtype, and so have all targets."""

    device: Device
    sources: tuple[Form, ...]
    targets: tuple[Form, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.targets[0].dtype

    @property
    def layout(self) -> str:
        return "any"

    @property
    def reads(self) -> tuple[str, ...]:
        return slots.roles("x", len(self.sources))

    @property
    def writes(self) -> tuple[str, ...]:
        return slots.roles("out", len(self.targets))


def walk(source: Form, target: Form) -> Matrices | None:
    """Rows are channels and columns are taps. A weight that keeps its order is one column. None if the kernel cannot
    make this copy. The target is dense."""
    if (elements := math.prod(target.shape)) > slots.LARGEST_SIZE:
        return None
    if has_strides(source, target.strides):
        return Matrices(Axis(1, 0, 0), Axis(elements, 1, 1), Axis(1, 1, elements))
    found = matrices(source.shape, source.strides, target.strides)
    if not found or found.columns.size > _MOST_TAPS:
        return None
    batch, rows, columns = found
    is_dense = rows.source == columns.size and (batch.size == 1 or batch.source == rows.size * columns.size)
    return found if is_dense and columns.target == rows.size else None
