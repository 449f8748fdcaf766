"""The finalizes of a norm whose statistics are each sample's own: group norm, and instance norm as groups of one.

    out = gain · (weight · (y + offset − mean) / deviation + bias) + shift

The offset is a convolution's bias and a sample's embedding. They, the gain and the shift all fold into the table that
the other kernels read, so none of them costs a pass over the map. These kernels move next to nothing, and latency
counts. A program takes a few whole groups of one sample, in LANES lanes each.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import load_or
from convweld.ops.norm.kernels.backward import add_parts, store_optional
from convweld.ops.norm.kernels.forward import merge_parts
from convweld.ops.norm.kernels.segments import table_of
from convweld.ops.norm.kernels.statistics import GAP, INVERSE_DEVIATION, MEAN, SCALE, SHIFT, per_channel, statistics_of
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _program_groups(channels: tl.tensor, size: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """This program's sample and channels. An idle lane's channel is past the last."""
    tiles, lane = tl.cdiv(channels // size, GROUPS), tl.arange(0, GROUPS * LANES)
    channel = (tl.program_id(0) % tiles * GROUPS + lane // LANES) * size + lane % LANES
    return tl.program_id(0) // tiles, tl.where(lane % LANES < size, channel, channels)


@triton.jit
def _group_mean(value: tl.tensor, inside: tl.tensor, size: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """In each lane, the mean over its group's."""
    groups = tl.reshape(tl.where(inside, value, 0.0), (value.shape[0] // LANES, LANES))
    totals = tl.reshape(tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape), value.shape)
    return tl.div_rn(totals, tl.zeros_like(totals) + size)


@kernel
def norm_sample_finalize(
    moments_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    weight_ptr: Unaligned,
    bias_ptr: Unaligned,
    conv_bias_ptr: Unaligned,
    embedding_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    all_parts: tl.int32,
    samples: tl.int32,
    channels: tl.int32,
    size: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # `seen` gets each instance's mean and unbiased variance, for running statistics.
    sample, channel = _program_groups(channels, size, GROUPS, LANES)
    inside, own, parts = channel < channels, sample.to(tl.int64) * channels + channel, all_parts // samples
    moments_ptr = table_of(moments_ptr, sample * parts, 3, channels)
    count, mean, m2 = merge_parts(moments_ptr, parts, channel, channels, channels, BLOCK_PARTS)
    shifted = mean + (load_or(conv_bias_ptr, channel, inside, 0.0) + load_or(embedding_ptr, own, inside, 0.0))
    gap = shifted - _group_mean(shifted, inside, size, LANES)
    gap -= _group_mean(gap, inside, size, LANES)  # the first mean's rounding, so that a constant group's gaps are zero
    variance = _group_mean(m2 / count + gap * gap, inside, size, LANES)
    inverse_deviation = tl.div_rn(tl.full(channel.shape, 1.0, tl.float32), tl.sqrt_rn(variance + eps))

    gain, at = load_or(gain_ptr, own, inside, 1.0), statistics_of(statistics_ptr, sample, channels) + channel
    shift = load_or(bias_ptr, channel, inside, 0.0) * gain + load_or(shift_ptr, own, inside, 0.0)
    tl.store(at + MEAN * channels, mean - gap, mask=inside)
    tl.store(at + SCALE * channels, load_or(weight_ptr, channel, inside, 1.0) * inverse_deviation * gain, mask=inside)
    tl.store(at + SHIFT * channels, shift, mask=inside)
    tl.store(at + INVERSE_DEVIATION * channels, inverse_deviation, mask=inside)
    tl.store(at + GAP * channels, gap, mask=inside)
    if seen_ptr is not None:
        at = table_of(seen_ptr, sample, 2, channels) + channel
        tl.store(at, shifted, mask=inside)
        tl.store(at + channels, m2 / (count - 1.0), mask=inside)


@kernel
def norm_sample_gradient_finalize(
    sums_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: Unaligned,
    bias_ptr: Unaligned,
    gain_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    embedding_gradient_ptr: tl.tensor,
    gain_gradient_ptr: tl.tensor,
    shift_gradient_ptr: tl.tensor,
    all_parts: tl.int32,
    sample_rows: tl.int32,
    samples: tl.int32,
    channels: tl.int32,
    size: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # Writes the sample's terms, and its shares in the gradients of the convolution's bias, the weight and the bias.
    sample, channel = _program_groups(channels, size, GROUPS, LANES)
    inside, first, parts = channel < channels, sample.to(tl.int64) * channels, all_parts // samples
    plain, centred = add_parts(table_of(sums_ptr, sample * parts, 2, channels), parts, channel, channels, BLOCK_PARTS)
    statistics_ptr = statistics_of(statistics_ptr, sample, channels)
    scale = per_channel(statistics_ptr, SCALE, channel, channels)
    inverse_deviation = per_channel(statistics_ptr, INVERSE_DEVIATION, channel, channels)
    normed = centred * inverse_deviation
    # Each is its term times the rows of a sample.
    slope = -_group_mean(scale * normed, inside, size, LANES) * inverse_deviation
    offset = -_group_mean(scale * plain, inside, size, LANES)
    terms_ptr = table_of(terms_ptr, sample, 2, channels)
    store_optional(terms_ptr, channel, channels, slope / sample_rows)
    store_optional(terms_ptr + channels, channel, channels, offset / sample_rows)

    at_offset = scale * plain + offset + slope * per_channel(statistics_ptr, GAP, channel, channels)
    at_offset = tl.where(size == 1, 0.0, at_offset)  # an instance's mean takes the offset away again
    gain = load_or(gain_ptr, first + channel, inside, 1.0)
    shares_ptr = table_of(shares_ptr, sample, 3, channels)
    store_optional(shares_ptr, channel, channels, at_offset)
    store_optional(shares_ptr + channels, channel, channels, normed * gain)
    store_optional(shares_ptr + 2 * channels, channel, channels, plain * gain)
    at_gain = load_or(weight_ptr, channel, inside, 1.0) * normed + load_or(bias_ptr, channel, inside, 0.0) * plain
    store_optional(embedding_gradient_ptr, first + channel, first + channels, at_offset)
    store_optional(gain_gradient_ptr, first + channel, first + channels, at_gain)
    store_optional(shift_gradient_ptr, first + channel, first + channels, plain)


@kernel
def norm_parameter_gradients(
    shares_ptr: tl.tensor,
    conv_bias_gradient_ptr: tl.tensor,
    weight_gradient_ptr: tl.tensor,
    bias_gradient_ptr: tl.tensor,
    parts: tl.int32,
    channels: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Adds [parts, 3, channels] shares in a fixed order.
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    conv_biases = tl.zeros((BLOCK_PARTS, BLOCK_CHANNELS), tl.float32)
    weights, biases = conv_biases, conv_biases
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[:, None]
        inside, at = (part < parts) & (channel[None, :] < channels), table_of(shares_ptr, part, 3, channels) + channel
        conv_biases += tl.load(at, mask=inside, other=0.0)
        weights += tl.load(at + channels, mask=inside, other=0.0)
        biases += tl.load(at + 2 * channels, mask=inside, other=0.0)
    store_optional(conv_bias_gradient_ptr, channel, channels, tl.sum(conv_biases, 0))
    store_optional(weight_gradient_ptr, channel, channels, tl.sum(weights, 0))
    store_optional(bias_gradient_ptr, channel, channels, tl.sum(biases, 0))
