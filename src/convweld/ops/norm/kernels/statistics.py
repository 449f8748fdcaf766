"""Device functions that read and apply a norm's statistics: in forward, backward and a convolution's epilogue."""

import triton
import triton.language as tl

from convweld.ops.norm.kernels.segments import table_of
from convweld.ops.norm.problem import STATISTICS

# The rows of the float32 [STATISTICS, channels] array that finalize writes for the other kernels, one a segment.
MEAN = tl.constexpr(0)
SCALE = tl.constexpr(1)  # γ / deviation
SHIFT = tl.constexpr(2)  # β
INVERSE_DEVIATION = tl.constexpr(3)
COUNT = tl.constexpr(4)
GAP = COUNT  # in its place for a sample, whose count is known: from MEAN to the channel's own mean
_ROWS = tl.constexpr(STATISTICS)


@triton.jit
def per_channel(table_ptr: tl.tensor, ROW: tl.constexpr, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """One row of a [rows, channels] table. `channel` is a [1, channels] tile."""
    return tl.load(table_ptr + ROW * channels + channel, mask=channel < channels, other=0.0)


@triton.jit
def load_norm(statistics_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        per_channel(statistics_ptr, MEAN, channel, channels),
        per_channel(statistics_ptr, SCALE, channel, channels),
        per_channel(statistics_ptr, SHIFT, channel, channels),
    )


@triton.jit
def statistics_of(statistics_ptr: tl.tensor, segment: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return table_of(statistics_ptr, segment, _ROWS, channels)


@triton.jit
def normalize(value: tl.tensor, norm: tl.tuple) -> tl.tensor:
    """Subtracting the mean first keeps the digits of data far from zero, which one folded shift would lose."""
    return (value - norm[0]) * norm[1] + norm[2]


@triton.jit
def scale_and_shift(statistics_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a product's epilogue: one multiply-add saves registers, and costs no more than the product's own rounding."""
    mean, scale, shift = load_norm(statistics_ptr, channel, channels)
    return scale, shift - mean * scale
