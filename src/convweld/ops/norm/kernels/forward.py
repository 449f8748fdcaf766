"""A norm forward: moments, batch norm's finalize, and the pass that applies the norm and its tail."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import (
    aligned,
    load_or,
    load_tile,
    merge_moments,
    narrow,
    of_slot,
    pitch_of,
    program_tile,
    size_of_slot,
    store_moments,
)
from convweld.ops.elementwise.kernels.activations import activate, is_flat
from convweld.ops.elementwise.kernels.masks import store_mask
from convweld.ops.norm.kernels.segments import aligned_rows, offsets_of, segment_of
from convweld.ops.norm.kernels.statistics import (
    COUNT,
    INVERSE_DEVIATION,
    MEAN,
    SCALE,
    SHIFT,
    load_norm,
    normalize,
    statistics_of,
)
from convweld.ops.norm.kernels.tail import load_scale, load_slopes
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _merge_lanes(
    count: tl.tensor, counts: tl.tensor, origins: tl.tensor, means: tl.tensor, m2s: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and M2 along the first axis, of lanes whose means are measured from their origins. The second pass also
    takes the first one's rounding out of the mean, so that a constant channel's is exact."""
    share = 1.0 / count
    rough = tl.sum(counts * (origins + means), 0) * share
    gaps = origins - rough[None, :] + means
    rest = tl.sum(counts * gaps, 0) * share
    return rough + rest, tl.sum(m2s + counts * gaps * gaps, 0) - count * rest * rest


@triton.jit
def _load_rows(
    y_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    sample_rows: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    PITCH: tl.constexpr,
) -> tl.tensor:
    at = y_ptr + offsets_of(row, rows, sample_rows, channel, channels, PITCH)
    inside = (row < rows) & (channel < channels)
    y = tl.load(at, mask=inside, other=0.0)
    if copy_ptr is not None:
        tl.store(copy_ptr + (row.to(tl.int64) * channels + channel), y, mask=inside)
    return y.to(tl.float32)


@kernel
def norm_moments(
    y_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    parts: tl.int32,
    BY_SAMPLE: tl.constexpr,
    STAGES: tl.constexpr,
    Y_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y once, and may write a copy. Each program takes every `parts`-th tile of rows and keeps its sums in
    # registers until the end.
    # A lane measures from its first value, so that an offset costs no digits, and follows Welford's rule, so that none
    # are lost if that value is an outlier. A row past the end gets a weight of zero.
    channels, sample_rows = aligned(channels, ALIGN), aligned_rows(sample_rows, Y_PITCH)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    lane = tl.arange(0, BLOCK_ROWS)[:, None]
    _, place, first, rows = segment_of(part, parts, rows, sample_rows, BY_SAMPLE)
    first, jump = first + place * BLOCK_ROWS, parts * BLOCK_ROWS
    origins = _load_rows(y_ptr, copy_ptr, first + lane, rows, sample_rows, channel, channels, Y_PITCH)
    means = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    m2s, steps = means, tl.full((), 1.0, tl.float32)
    for start in tl.range(first + jump, rows, jump, num_stages=STAGES):
        gap = _load_rows(y_ptr, copy_ptr, start + lane, rows, sample_rows, channel, channels, Y_PITCH) - origins - means
        steps += 1.0
        share = 1.0 / steps
        means += gap * tl.where(start + lane < rows, share, 0.0)
        m2s += gap * tl.where(start + lane < rows, 1.0 - share, 0.0) * gap
    # Carried out of the loop, `start` would stop Triton from pipelining the loads.
    last = first + (steps.to(tl.int32) - 1) * jump
    counts = tl.where(last + lane < rows, steps, steps - 1.0)
    count = (steps - 1.0) * BLOCK_ROWS + tl.minimum(rows - last, BLOCK_ROWS)
    mean, m2 = _merge_lanes(count, counts, origins, means, m2s)
    store_moments(moments_ptr, part, channel, channels, count, mean[None, :], m2[None, :])


@triton.jit
def _advanced(old: tl.tensor, new: tl.tensor, momentum: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # As in cuDNN, a momentum of 1 replaces even an infinity or NaN.
    return narrow((1.0 - momentum) * tl.where(momentum == 1.0, 0.0, old) + momentum * new, dtype)


@triton.jit
def merge_parts(
    moments_ptr: tl.tensor,
    parts: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    pitch: tl.tensor,
    BLOCK_PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count, mean and M2 of all parts, merged in a fixed order."""
    counts = tl.zeros((BLOCK_PARTS, channel.shape[0]), tl.float32)
    means, m2s = counts, counts
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[:, None]
        inside = (part < parts) & (channel[None, :] < channels)
        at = moments_ptr + part.to(tl.int64) * 3 * pitch + channel[None, :]
        count, mean = tl.load(at, mask=inside, other=0.0), tl.load(at + pitch, mask=inside, other=0.0)
        m2 = tl.load(at + 2 * pitch, mask=inside, other=0.0)
        means = tl.where(counts == 0.0, mean, means)  # a lane's first part is taken exactly
        counts, means, m2s = merge_moments(counts, means, m2s, count, mean, m2)
    count = tl.sum(counts, 0)
    mean, m2 = _merge_lanes(count, counts, means, tl.zeros_like(means), m2s)
    return count, mean, tl.where(m2 < 0.0, 0.0, m2)


@triton.jit
def _store_statistics(
    statistics_ptr: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
) -> None:
    """The variance has eps added."""
    inverse_deviation = tl.div_rn(tl.full(channel.shape, 1.0, tl.float32), tl.sqrt_rn(variance))
    at, inside = statistics_ptr + channel, channel < channels
    tl.store(at + MEAN * channels, mean, mask=inside)
    tl.store(at + SCALE * channels, weight * inverse_deviation, mask=inside)
    tl.store(at + SHIFT * channels, bias, mask=inside)
    tl.store(at + INVERSE_DEVIATION * channels, inverse_deviation, mask=inside)


@kernel
def norm_finalize(
    moments_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: Unaligned,
    bias_ptr: Unaligned,
    running_mean_ptr: Unaligned,
    running_var_ptr: Unaligned,
    counter_ptr: Unaligned,
    conv_bias_ptr: Unaligned,
    momentum: tl.float32,
    eps: tl.float32,
    parts: tl.int32,
    channels: tl.int32,
    CUMULATIVE: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Moves next to nothing, so latency counts: few channels a program, and many parts a load. The vectors are loaded
    # first, since no load can pass a store, and each would else wait for memory by itself. Without moments the
    # running statistics are used as they are. The convolution leaves its bias out, which only shifts the running mean.
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channel < channels
    weight, bias = load_or(weight_ptr, channel, inside, 1.0), load_or(bias_ptr, channel, inside, 0.0)
    conv_bias = load_or(conv_bias_ptr, channel, inside, 0.0)
    running_mean = load_or(running_mean_ptr, channel, inside, 0.0)
    running_var = load_or(running_var_ptr, channel, inside, 1.0)
    if moments_ptr is None:
        mean, variance = running_mean - conv_bias, running_var
    else:
        if counter_ptr is not None:
            batches = tl.load(counter_ptr)
        count, mean, m2 = merge_parts(moments_ptr, parts, channel, channels, pitch_of(channels, PITCH), BLOCK_PARTS)
        variance = m2 / count
        tl.store(statistics_ptr + COUNT * channels + channel, count, mask=inside)
        if CUMULATIVE:  # every program reads the counter, so the host has advanced it already
            momentum = 1.0 / batches.to(tl.float32)
        elif counter_ptr is not None:
            if tl.program_id(0) == 0:
                tl.store(counter_ptr, batches + 1)
        if running_mean_ptr is not None:
            running_mean = _advanced(running_mean, mean + conv_bias, momentum, running_mean_ptr.dtype.element_ty)
            running_var = _advanced(running_var, m2 / (count - 1.0), momentum, running_var_ptr.dtype.element_ty)
            tl.store(running_mean_ptr + channel, running_mean, mask=inside)
            tl.store(running_var_ptr + channel, running_var, mask=inside)
    _store_statistics(statistics_ptr, channel, channels, mean, variance + eps, weight, bias)


@triton.jit
def _load_from_slot(
    vector_ptrs: tl.tuple, slot: tl.tensor, channel: tl.tensor, channels: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    if vector_ptrs[0] is None:
        return tl.full(channel.shape, DEFAULT, tl.float32)
    else:
        return load_or(of_slot(vector_ptrs, slot), channel, channel < channels, DEFAULT)


@kernel
def norm_frozen_statistics(
    statistics_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    bias_ptrs: tl.tuple,
    running_mean_ptrs: tl.tuple,
    running_var_ptrs: tl.tuple,
    conv_bias_ptrs: tl.tuple,
    epsilons: tl.tuple,
    channel_counts: tl.tuple,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Finalize for several frozen norms, one for each place along the grid's second axis. A thread takes one channel,
    # so a vector may lie at any address.
    slot, channel = tl.program_id(1), tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channels = size_of_slot(channel_counts, slot)
    weight = _load_from_slot(weight_ptrs, slot, channel, channels, 1.0)
    bias = _load_from_slot(bias_ptrs, slot, channel, channels, 0.0)
    mean = _load_from_slot(running_mean_ptrs, slot, channel, channels, 0.0)
    mean -= _load_from_slot(conv_bias_ptrs, slot, channel, channels, 0.0)
    variance = _load_from_slot(running_var_ptrs, slot, channel, channels, 1.0) + of_slot(epsilons, slot)
    _store_statistics(of_slot(statistics_ptrs, slot), channel, channels, mean, variance, weight, bias)


@kernel
def norm_merge(
    moments_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    parts: tl.int32,
    channels: tl.int32,
    pitch: tl.int32,
    first: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # All parts as one, from channel `first` of a [3, pitch] table: for ranks to exchange, or for norms to share.
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    count, mean, m2 = merge_parts(moments_ptr, parts, channel, channels, channels, BLOCK_PARTS)
    at, inside = merged_ptr + first + channel, channel < channels
    tl.store(at, count, mask=inside)
    tl.store(at + pitch, mean, mask=inside)
    tl.store(at + 2 * pitch, m2, mask=inside)


@kernel
def norm_apply(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    residual_statistics_ptr: tl.tensor,
    sample_scale_ptr: Unaligned,
    act_slopes_ptr: Unaligned,
    after_slopes_ptr: Unaligned,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    parts: tl.int32,
    BY_SAMPLE: tl.constexpr,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    Y_PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y and the residual, writes the output and a bit an element. One tile a program; a thread stays on the same
    # eight channels, so it loads their statistics once.
    channels, sample_rows = aligned(channels, ALIGN), aligned_rows(sample_rows, OUT_PITCH)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    segment, place, first, rows = segment_of(part, parts, rows, sample_rows, BY_SAMPLE)
    row = first + place * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    offset = row.to(tl.int64) * channels + channel
    y = load_tile(y_ptr, row, channel, inside, pitch_of(channels, Y_PITCH))
    slopes = load_slopes(act_slopes_ptr, after_slopes_ptr, channel, channels, ACT, AFTER)
    norm = load_norm(statistics_of(statistics_ptr, segment, channels), channel, channels)
    value = activate(normalize(y, norm), ACT, slopes[0])
    if sample_scale_ptr is not None:
        value *= load_scale(sample_scale_ptr, row, rows, channel, channels, sample_rows, BY_CHANNEL)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        if residual_statistics_ptr is not None:
            norm = load_norm(statistics_of(residual_statistics_ptr, segment, channels), channel, channels)
            residual = normalize(residual, norm)
        value += residual
    destination = offsets_of(row, rows, sample_rows, channel, channels, OUT_PITCH)
    tl.store(out_ptr + destination, narrow(activate(value, AFTER, slopes[1]), out_ptr.dtype.element_ty), mask=inside)
    if mask_ptr is not None:
        store_mask(mask_ptr, is_flat(value, AFTER), row, rows, channels)
