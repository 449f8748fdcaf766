"""Layer norm over channels, each way. A tile is a few whole rows, so a row's sums never leave the registers."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, load_for_rows, load_tile, narrow
from convweld.ops.elementwise.kernels.activations import activate, through_activation
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _vectors(
    conv_bias_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    return (
        load_for_rows(conv_bias_ptr, channel, channels, 0.0, BLOCK_ROWS),
        load_for_rows(weight_ptr, channel, channels, 1.0, BLOCK_ROWS),
        load_for_rows(bias_ptr, channel, channels, 0.0, BLOCK_ROWS),
    )


@triton.jit
def _row_mean(value: tl.tensor, inside: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside, value, 0.0), 1, keep_dims=True) * share


@kernel
def layer_norm_apply(
    y_ptr: tl.tensor,
    conv_bias_ptr: Unaligned,
    weight_ptr: Unaligned,
    bias_ptr: Unaligned,
    eps: tl.float32,
    statistics_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y, and writes the output and two numbers a row. The programs take the tiles in turns.
    channels = aligned(channels, ALIGN)
    channel, share = tl.arange(0, BLOCK_CHANNELS)[None, :], 1.0 / channels
    conv_bias, weight, bias = _vectors(conv_bias_ptr, weight_ptr, bias_ptr, channel, channels, BLOCK_ROWS)
    for start in tl.range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (row < rows) & (channel < channels)
        y = load_tile(y_ptr, row, channel, inside, channels) + conv_bias
        mean = _row_mean(y, inside, share)
        mean += _row_mean(y - mean, inside, share)  # the first mean's rounding, so that a constant row's is exact
        inverse_deviation = tl.rsqrt(_row_mean((y - mean) * (y - mean), inside, share) + eps)
        out = narrow(activate((y - mean) * inverse_deviation * weight + bias, ACT), out_ptr.dtype.element_ty)
        tl.store(out_ptr + (row.to(tl.int64) * channels + channel), out, mask=inside)
        if statistics_ptr is not None:
            tl.store(statistics_ptr + row, mean, mask=row < rows)
            tl.store(statistics_ptr + rows + row, inverse_deviation, mask=row < rows)


@kernel
def layer_norm_gradient(
    gradient_ptr: tl.tensor,
    y_ptr: tl.tensor,
    conv_bias_ptr: Unaligned,
    weight_ptr: Unaligned,
    bias_ptr: Unaligned,
    statistics_ptr: tl.tensor,
    y_gradient_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the gradient and y, and writes y's gradient. The programs take the tiles in turns, and each keeps its
    # [3, channels] shares in the gradients of the convolution's bias, the weight and the bias in registers.
    channels = aligned(channels, ALIGN)
    channel, share = tl.arange(0, BLOCK_CHANNELS)[None, :], 1.0 / channels
    conv_bias, weight, bias = _vectors(conv_bias_ptr, weight_ptr, bias_ptr, channel, channels, BLOCK_ROWS)
    at_conv_bias = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    at_weight, at_bias = at_conv_bias, at_conv_bias
    for start in tl.range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (row < rows) & (channel < channels)
        mean = tl.load(statistics_ptr + row, mask=row < rows, other=0.0)
        inverse_deviation = tl.load(statistics_ptr + rows + row, mask=row < rows, other=0.0)
        normed = (load_tile(y_ptr, row, channel, inside, channels) + conv_bias - mean) * inverse_deviation
        normed = tl.where(inside, normed, 0.0)
        gradient = through_activation(
            load_tile(gradient_ptr, row, channel, inside, channels), normed * weight + bias, ACT
        )
        at_normed = gradient * weight
        slope, offset = tl.sum(at_normed * normed, 1, keep_dims=True), tl.sum(at_normed, 1, keep_dims=True)
        at_y = (at_normed - (slope * normed + offset) * share) * inverse_deviation
        at_conv_bias += at_y
        at_weight += gradient * normed
        at_bias += gradient
        if y_gradient_ptr is not None:
            at = y_gradient_ptr + (row.to(tl.int64) * channels + channel)
            tl.store(at, narrow(at_y, y_gradient_ptr.dtype.element_ty), mask=inside)

    at = shares_ptr + tl.program_id(0) * 3 * channels + channel
    tl.store(at, tl.sum(at_conv_bias, 0, keep_dims=True), mask=channel < channels)
    tl.store(at + channels, tl.sum(at_weight, 0, keep_dims=True), mask=channel < channels)
    tl.store(at + 2 * channels, tl.sum(at_bias, 0, keep_dims=True), mask=channel < channels)
