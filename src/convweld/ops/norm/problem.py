"""Descriptions of a batch norm and of the elementwise work after it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from convweld.ops.common.rows import Place
from convweld.ops.common.tensors import Shape
from convweld.ops.elementwise.activations import MASKED, Activation
from convweld.ops.pool.problem import MaxPool
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, map_form, table_form

STATISTICS = 5  # rows of the table that finalize writes: see kernels/statistics.py


class NormSettings(NamedTuple):
    batch_statistics: bool
    cumulative: bool = False  # the running statistics are plain averages
    promotes: bool = False  # the output takes the parameters' dtype if that is wider, as FrozenBatchNorm2d's does
    group: str | None = None  # the name of the process group that shares the statistics; "" for the default one


class Tail(NamedTuple):
    """What follows a norm: `after(sample_scale · act(normed) + residual)`, or `pool(act(normed))`."""

    act: Activation = Activation()
    scaled: bool = False  # by one factor a sample, as in drop-path
    by_channel: bool = False  # or by one for each of its channels, as in Dropout2d
    residual: torch.dtype | None = None
    residual_normed: bool = False  # the residual has a norm of its own, applied on the way
    after: Activation = Activation()
    pool: MaxPool | None = None

    @property
    def learns(self) -> bool:
        """Whether an activation has slopes, which only the norm's own kernels read."""
        return self.act.is_learned or self.after.is_learned

    @property
    def keeps_mask(self) -> bool:
        """Whether forward keeps a bit an element, so that backward need not read the residual."""
        return self.after.name in MASKED and not self.residual_normed

    @property
    def rereads_residual(self) -> bool:
        return self.residual_normed or not (self.keeps_mask or self.after.name == "none")


@dataclass(frozen=True)
class NormProblem:
    """Feature maps are channels-last and aligned to 16 bytes."""

    device: Device
    dtype: torch.dtype
    shape: Shape
    out_dtype: torch.dtype
    tail: Tail = Tail()  # noqa: RUF009 (a tuple)
    settings: NormSettings = NormSettings(True)  # noqa: RUF009
    ranks: int = 1  # that share the statistics
    differentiable: bool = True
    pitch: int = 0  # of the map that the pass writes, if that is a channel slice of a wider one
    y_pitch: int = 0  # and of the maps that it reads. A pool's passes take neither
    gradient_pitch: int = 0
    table: Place | None = None  # of these channels in a table of moments that norms share
    accumulates: bool = False  # y's gradient is added to what its destination holds

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def rows(self) -> int:
        return self.shape[0] * self.shape[2] * self.shape[3]

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def mask(self) -> Form:
        return table_form(self.rows, (self.channels + 31) // 32 * 4, dtype=torch.uint8)

    @property
    def statistics(self) -> Form:
        return table_form(STATISTICS, self.channels)

    @property
    def y_gradient(self) -> Form:
        return map_form(self.shape, self.dtype, self.pitch)

    @cached_property
    def output(self) -> Shape:
        return self.tail.pool.output(self.shape) if self.tail.pool else self.shape
