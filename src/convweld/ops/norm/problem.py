"""Descriptions of a norm and of the elementwise work after it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from convweld.ops.common.rows import Place, rows_of
from convweld.ops.elementwise.activations import MASKED, Activation
from convweld.ops.pool.problem import MaxPool
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, map_form, table_form

STATISTICS = 5  # rows of the table that finalize writes: see kernels/statistics.py
# [samples, channels] operands of a norm by sample: one is added before it, and the others scale and shift after it.
BY_SAMPLE_ROLES = ("embedding", "gain", "shift")
FROZEN_ROLES = ("weight", "bias", "running_mean", "running_var", "conv_bias", "eps")
# In the place of a pitch, for a norm by sample's map that is NCHW or NCDHW. Its pixels then come in eights.
DEFAULT_LAYOUT, PLANE_ALIGNMENT = -1, 8


class NormSettings(NamedTuple):
    batch_statistics: bool
    cumulative: bool = False  # the running statistics are plain averages
    promotes: bool = False  # the output takes the parameters' dtype if that is wider, as FrozenBatchNorm2d's does
    group: str | None = None  # the name of the process group that shares the statistics; "" for the default one
    # What one mean spans besides the pixels: the "batch", a sample's "group" of channels, or an "instance", which is a
    # group of one. A "scale" has no statistics at all, and only multiplies by its weight.
    spans: str = "batch"
    channel_groups: int = 0
    widens: bool = False  # it works in float32, as autocast has it on a GPU
    narrows_again: bool = False  # and its result is cast back

    @property
    def by_sample(self) -> bool:
        return self.batch_statistics and self.spans != "batch"

    @property
    def recorded_as(self) -> str:
        return {"batch": "batch_norm", "scale": "layer_scale"}.get(self.spans, "group_norm")


class Tail(NamedTuple):
    """What follows a norm: `after(sample_scale · act(normed) + residual)`, or `pool(act(normed))`."""

    act: Activation = Activation()
    scaled: bool = False  # by one factor a sample, as in drop-path
    by_channel: bool = False  # or by one for each of its channels, as in Dropout2d
    residual: torch.dtype | None = None
    residual_normed: bool = False  # the residual has a norm of its own, applied on the way
    after: Activation = Activation()
    pool: MaxPool | None = None
    fixed: bool = False  # its norms are frozen, parameters and all, so their gradients need neither y

    @property
    def learns(self) -> bool:
        """Whether an activation has slopes, which only the norm's own kernels read."""
        return self.act.is_learned or self.after.is_learned

    @property
    def keeps_mask(self) -> bool:
        """Whether forward keeps a bit an element, so that backward need not read the residual."""
        return self.after.name in MASKED and (self.fixed or not self.residual_normed)

    @property
    def rereads_residual(self) -> bool:
        return (self.residual_normed and not self.fixed) or not (self.keeps_mask or self.after.is_linear)

    @property
    def rereads_y(self) -> bool:
        return not (self.fixed and self.act.is_linear) or self.rereads_residual


@dataclass(frozen=True)
class FrozenNorms:
    """Several norms whose statistics are known beforehand."""

    device: Device
    dtype: torch.dtype
    channels: tuple[int, ...]

    @property
    def layout(self) -> str:
        return "any"


@dataclass(frozen=True)
class NormProblem:
    """Feature maps are aligned to 16 bytes, and channels-last unless their pitch is DEFAULT_LAYOUT."""

    device: Device
    dtype: torch.dtype
    shape: tuple[int, ...]
    out_dtype: torch.dtype
    tail: Tail = Tail()  # noqa: RUF009 (a tuple)
    settings: NormSettings = NormSettings(True)  # noqa: RUF009
    ranks: int = 1  # that share the statistics
    differentiable: bool = True
    pitch: int = 0  # of the map that the pass writes, if that is a channel slice of a wider one
    y_pitch: int = 0  # and of the maps that it reads. A pool's passes take neither
    gradient_pitch: int = 0
    table: Place | None = None  # of these channels in a table of moments that norms share
    onto_pitch: int = 0  # of the gradient that y has so far
    tracks: bool = False  # an instance norm advances running statistics

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def turns(self) -> bool:
        """Whether a tile is read or written in both layouts."""
        return DEFAULT_LAYOUT in (self.pitch, self.y_pitch, self.gradient_pitch)

    @property
    def rows(self) -> int:
        return rows_of(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def group_size(self) -> int:
        """The channels that share a mean."""
        return self.channels // self.settings.channel_groups if self.settings.spans == "group" else 1

    @property
    def segments(self) -> int:
        """The runs of rows that have statistics of their own."""
        return self.shape[0] if self.settings.by_sample else 1

    @property
    def mask(self) -> Form:
        return table_form(self.rows, (self.channels + 31) // 32 * 4, dtype=torch.uint8)

    @property
    def statistics(self) -> Form:
        return table_form(self.segments * STATISTICS, self.channels)

    def written(self, dtype: torch.dtype) -> Form:
        is_default = self.pitch == DEFAULT_LAYOUT
        return table_form(*self.shape, dtype=dtype) if is_default else map_form(self.shape, dtype, self.pitch)

    @property
    def y_gradient(self) -> Form:
        return self.written(self.dtype)

    @cached_property
    def output(self) -> tuple[int, ...]:
        return self.tail.pool.output(self.shape) if self.tail.pool else self.shape
