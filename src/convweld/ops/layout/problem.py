"""A copy between two layouts, reduced to a batch of matrices that are transposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.runtime.device import Device


class Axis(NamedTuple):
    size: int
    source: int  # its stride there
    target: int


class Matrices(NamedTuple):
    batch: Axis
    rows: Axis  # neighbours in the target
    columns: Axis  # neighbours in the source


@dataclass(frozen=True)
class TransposeProblem:
    device: Device
    dtype: torch.dtype  # of the target
    source_dtype: torch.dtype
    matrices: Matrices
    aligned: tuple[bool, bool]  # to 16 bytes: the source, and the target

    @property
    def layout(self) -> str:
        return "strided"


def matrices(shape: Sequence[int], source: Sequence[int], target: Sequence[int]) -> Matrices | None:
    """None if the copy transposes nothing, or takes more than three axes to walk."""
    axes: list[Axis] = []
    for axis in sorted(map(Axis, shape, source, target), key=lambda axis: axis.target):
        if axes and axis[1:] == (axes[-1].size * axes[-1].source, axes[-1].size * axes[-1].target):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    columns = next((axis for axis in axes[1:] if axis.source == 1), None)
    if columns is None or axes[0].target != 1 or len(axes) > 3:
        return None
    return Matrices(next((axis for axis in axes[1:] if axis is not columns), Axis(1, 0, 0)), axes[0], columns)
