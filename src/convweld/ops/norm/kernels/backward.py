"""A norm backward. With g the gradient at the norm's output: per-channel sums of g and g·(y − mean), a finalize,
and dy = scale·g + slope·(y − mean) + offset."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, load_tile, narrow, pitch_of, program_tile
from convweld.ops.elementwise.kernels.activations import activate, through_activation, through_mask
from convweld.ops.elementwise.kernels.masks import load_mask
from convweld.ops.norm.kernels.segments import aligned_rows, offsets_of, segment_of, table_of
from convweld.ops.norm.kernels.statistics import (
    COUNT,
    INVERSE_DEVIATION,
    SCALE,
    load_norm,
    normalize,
    per_channel,
    statistics_of,
)
from convweld.ops.norm.kernels.tail import load_scale, load_slopes
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _through_tail(
    gradient_ptr: tl.tensor,
    more_ptr: tl.tensor,
    y_ptr: tl.tensor,
    norm: tl.tuple,
    residual_ptr: tl.tensor,
    residual_norm: tl.tuple,
    sample_scale_ptr: tl.tensor,
    slopes: tl.tuple,
    mask_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    sample_rows: tl.tensor,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    Y_PITCH: tl.constexpr,
    GRADIENT_PITCH: tl.constexpr,
    RESIDUAL_NORMED: tl.constexpr,
) -> tl.tuple:
    """One tile's gradient at the norm's output and y; then its gradient at the add and the residual's own y; and each
    element's term in the gradients of two PReLUs' slopes.

    Activations are recomputed from y, which is read anyway. Gradients outside the map are zero.
    """
    inside = (row < rows) & (channel < channels)
    at = gradient_ptr + offsets_of(row, rows, sample_rows, channel, channels, GRADIENT_PITCH)
    at_out = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    if more_ptr is not None:
        at_out += load_tile(more_ptr, row, channel, inside, channels)
    y = tl.zeros_like(at_out)  # a fixed norm's gradient may not depend on it
    if y_ptr is not None:
        y = load_tile(y_ptr, row, channel, inside, pitch_of(channels, Y_PITCH))
    normed = normalize(y, norm)
    sample_scale = 1.0
    if sample_scale_ptr is not None:
        sample_scale = load_scale(sample_scale_ptr, row, rows, channel, channels, sample_rows, BY_CHANNEL)
    residual_y, summed = y, activate(normed, ACT, slopes[0]) * sample_scale
    if residual_ptr is not None:
        residual_y = load_tile(residual_ptr, row, channel, inside, channels)
        summed += normalize(residual_y, residual_norm) if RESIDUAL_NORMED else residual_y
    if mask_ptr is not None:
        at_add = through_mask(at_out, load_mask(mask_ptr, row, rows, channels, channel.shape[1]), AFTER)
    else:
        at_add = through_activation(at_out, summed, AFTER, slopes[1])
    at_act = at_add * sample_scale
    at_slopes = (tl.where(normed > 0.0, 0.0, at_act * normed), tl.where(summed > 0.0, 0.0, at_out * summed))
    return through_activation(at_act, normed, ACT, slopes[0]), y, at_add, residual_y, at_slopes


@triton.jit
def _load_norms(
    statistics_ptr: tl.tensor, residual_ptr: tl.tensor, segment: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    """This norm's statistics, and the residual's if it has a norm."""
    norm = load_norm(statistics_of(statistics_ptr, segment, channels), channel, channels)
    if residual_ptr is None:
        return norm, norm
    else:
        return norm, load_norm(statistics_of(residual_ptr, segment, channels), channel, channels)


@triton.jit
def _store_sums(
    sums_ptr: tl.tensor, part: tl.tensor, channel: tl.tensor, channels: tl.tensor, plain: tl.tensor, centred: tl.tensor
) -> None:
    at = sums_ptr + part.to(tl.int64) * 2 * channels + channel
    tl.store(at, tl.sum(plain, 0, keep_dims=True), mask=channel < channels)
    tl.store(at + channels, tl.sum(centred, 0, keep_dims=True), mask=channel < channels)


@triton.jit
def _store_slope_sums(
    sums_ptr: tl.tensor, part: tl.tensor, channel: tl.tensor, channels: tl.tensor, sums: tl.tensor
) -> None:
    if sums_ptr is not None:
        at = sums_ptr + part.to(tl.int64) * channels + channel
        tl.store(at, tl.sum(sums, 0, keep_dims=True), mask=channel < channels)


@kernel
def norm_gradient_sums(
    gradient_ptr: tl.tensor,
    more_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    residual_statistics_ptr: tl.tensor,
    sample_scale_ptr: Unaligned,
    act_slopes_ptr: Unaligned,
    after_slopes_ptr: Unaligned,
    mask_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    residual_sums_ptr: tl.tensor,
    act_sums_ptr: tl.tensor,
    after_sums_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    parts: tl.int32,
    BY_SAMPLE: tl.constexpr,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    Y_PITCH: tl.constexpr,
    GRADIENT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the gradient, y, and the mask or the residual; writes [parts, 2, channels] sums for each norm, and
    # [parts, channels] for each PReLU. Each program takes every `parts`-th tile of rows and keeps its sums
    # in registers until the end. A gradient that comes in two parts is added up here, and written as it is at the add.
    NORMED: tl.constexpr = residual_statistics_ptr is not None
    channels, sample_rows = aligned(channels, ALIGN), aligned_rows(sample_rows, GRADIENT_PITCH)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    segment, place, first, rows = segment_of(part, parts, rows, sample_rows, BY_SAMPLE)
    norm, residual_norm = _load_norms(statistics_ptr, residual_statistics_ptr, segment, channel, channels)
    slopes = load_slopes(act_slopes_ptr, after_slopes_ptr, channel, channels, ACT, AFTER)
    plain = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    centred, residual_plain, residual_centred, act_sums, after_sums = plain, plain, plain, plain, plain
    for start in tl.range(first + place * BLOCK_ROWS, rows, parts * BLOCK_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        at_norm, y, at_add, residual_y, at_slopes = _through_tail(
            gradient_ptr, more_ptr, y_ptr, norm, residual_ptr, residual_norm, sample_scale_ptr, slopes, mask_ptr,
            row, rows, channel, channels, sample_rows, ACT, AFTER, BY_CHANNEL, Y_PITCH, GRADIENT_PITCH, NORMED,
        )  # fmt: skip
        if total_ptr is not None:
            at, inside = total_ptr + (row.to(tl.int64) * channels + channel), (row < rows) & (channel < channels)
            tl.store(at, narrow(at_add, total_ptr.dtype.element_ty), mask=inside)
        plain += at_norm
        centred += at_norm * (y - norm[0])
        if NORMED:
            residual_plain += at_add
            residual_centred += at_add * (residual_y - residual_norm[0])
        if act_sums_ptr is not None:
            act_sums += at_slopes[0]
        if after_sums_ptr is not None:
            after_sums += at_slopes[1]
    _store_sums(sums_ptr, part, channel, channels, plain, centred)
    _store_slope_sums(act_sums_ptr, part, channel, channels, act_sums)
    _store_slope_sums(after_sums_ptr, part, channel, channels, after_sums)
    if NORMED:
        _store_sums(residual_sums_ptr, part, channel, channels, residual_plain, residual_centred)


@triton.jit
def store_optional(vector_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor, value: tl.tensor) -> None:
    if vector_ptr is not None:
        tl.store(vector_ptr + channel, narrow(value, vector_ptr.dtype.element_ty), mask=channel < channels)


@triton.jit
def add_parts(
    sums_ptr: tl.tensor, parts: tl.tensor, channel: tl.tensor, channels: tl.tensor, BLOCK_PARTS: tl.constexpr
) -> tl.tuple:
    """The totals of g and of g·(y − mean), added in a fixed order."""
    plains = tl.zeros((BLOCK_PARTS, channel.shape[0]), tl.float32)
    centreds = plains
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[:, None]
        inside = (part < parts) & (channel[None, :] < channels)
        at = sums_ptr + part.to(tl.int64) * 2 * channels + channel[None, :]
        plains += tl.load(at, mask=inside, other=0.0)
        centreds += tl.load(at + channels, mask=inside, other=0.0)
    return tl.sum(plains, 0), tl.sum(centreds, 0)


@kernel
def norm_gradient_finalize(
    sums_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    conv_bias_gradient_ptr: tl.tensor,
    weight_gradient_ptr: tl.tensor,
    bias_gradient_ptr: tl.tensor,
    parts: tl.int32,
    channels: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Batch norm's. Writes the parameters' gradients and the [2, channels] terms, slope and offset. The terms
    # are linear in the sums, so ranks that share statistics simply add theirs. As in forward, the vectors
    # are loaded first.
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    scale = per_channel(statistics_ptr, SCALE, channel, channels)
    inverse_deviation = per_channel(statistics_ptr, INVERSE_DEVIATION, channel, channels)
    if terms_ptr is not None:
        count = per_channel(statistics_ptr, COUNT, channel, channels)
    bias_gradient, centred = add_parts(sums_ptr, parts, channel, channels, BLOCK_PARTS)
    weight_gradient = centred * inverse_deviation
    store_optional(weight_gradient_ptr, channel, channels, weight_gradient)
    store_optional(bias_gradient_ptr, channel, channels, bias_gradient)
    if terms_ptr is not None:
        share = -scale / count
        store_optional(terms_ptr, channel, channels, share * inverse_deviation * weight_gradient)
        store_optional(terms_ptr + channels, channel, channels, share * bias_gradient)
        scale = tl.zeros_like(scale)  # the mean takes the convolution's bias away again
    store_optional(conv_bias_gradient_ptr, channel, channels, scale * bias_gradient)


@kernel
def norm_slope_gradient(
    sums_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    parts: tl.int32,
    slopes: tl.int32,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_SLOPES: tl.constexpr,
) -> None:
    # Adds [parts, slopes] sums in a fixed order, under a megabyte in all. For a slope that the channels share, every
    # channel's sum counts as a part.
    slope = tl.program_id(0) * BLOCK_SLOPES + tl.arange(0, BLOCK_SLOPES)
    totals = tl.zeros((BLOCK_PARTS, BLOCK_SLOPES), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[:, None]
        inside = (part < parts) & (slope[None, :] < slopes)
        totals += tl.load(sums_ptr + part.to(tl.int64) * slopes + slope[None, :], mask=inside, other=0.0)
    store_optional(gradient_ptr, slope, slopes, tl.sum(totals, 0))


@triton.jit
def load_terms(terms_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor, segment: tl.tensor = None) -> tl.tuple:
    """Slope and offset. Frozen statistics have none."""
    if terms_ptr is None:
        return (channel,)
    else:
        if segment is not None:
            terms_ptr = table_of(terms_ptr, segment, 2, channels)
        return per_channel(terms_ptr, 0, channel, channels), per_channel(terms_ptr, 1, channel, channels)


@triton.jit
def through_norm(gradient: tl.tensor, y: tl.tensor, norm: tl.tuple, terms: tl.tuple) -> tl.tensor:
    """The gradient at y."""
    gradient *= norm[1]
    if len(terms) == 2:
        gradient += terms[0] * (y - norm[0]) + terms[1]
    return gradient


@kernel
def norm_input_gradient(
    gradient_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    residual_statistics_ptr: tl.tensor,
    sample_scale_ptr: Unaligned,
    act_slopes_ptr: Unaligned,
    after_slopes_ptr: Unaligned,
    mask_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    residual_terms_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    y_gradient_ptr: tl.tensor,
    residual_gradient_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    segments: tl.int32,
    parts: tl.int32,
    BY_SAMPLE: tl.constexpr,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    Y_PITCH: tl.constexpr,
    GRADIENT_PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ONTO_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads what the sums read, and writes the gradients of y and of the residual. One tile a program, last rows first:
    # the sums ended there, so those are still in the L2 cache. If the next layer did not keep this one's output, that
    # is written again.
    NORMED: tl.constexpr = residual_statistics_ptr is not None
    channels, sample_rows = aligned(channels, ALIGN), aligned_rows(sample_rows, GRADIENT_PITCH, OUT_PITCH)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    segment, place, first, rows = segment_of(segments * parts - 1 - part, parts, rows, sample_rows, BY_SAMPLE)
    row = first + place * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    norm, residual_norm = _load_norms(statistics_ptr, residual_statistics_ptr, segment, channel, channels)
    slopes = load_slopes(act_slopes_ptr, after_slopes_ptr, channel, channels, ACT, AFTER)
    at_norm, y, at_add, residual_y, _ = _through_tail(
        gradient_ptr, None, y_ptr, norm, residual_ptr, residual_norm, sample_scale_ptr, slopes, mask_ptr,
        row, rows, channel, channels, sample_rows, ACT, AFTER, BY_CHANNEL, Y_PITCH, GRADIENT_PITCH, NORMED,
    )  # fmt: skip
    inside = (row < rows) & (channel < channels)
    offset = row.to(tl.int64) * channels + channel
    at_y = through_norm(at_norm, y, norm, load_terms(terms_ptr, channel, channels, segment))
    destination = offsets_of(row, rows, sample_rows, channel, channels, OUT_PITCH)
    if onto_ptr is not None:  # the gradient that y has so far, which may lie in the destination
        at_y += load_tile(onto_ptr, row, channel, inside, pitch_of(channels, ONTO_PITCH))
    tl.store(y_gradient_ptr + destination, narrow(at_y, y_gradient_ptr.dtype.element_ty), mask=inside)
    if activated_ptr is not None:
        activated = narrow(activate(normalize(y, norm), ACT, slopes[0]), activated_ptr.dtype.element_ty)
        tl.store(activated_ptr + offset, activated, mask=inside)
    if residual_gradient_ptr is not None:
        if NORMED:
            residual_terms = load_terms(residual_terms_ptr, channel, channels, segment)
            at_add = through_norm(at_add, residual_y, residual_norm, residual_terms)
        tl.store(residual_gradient_ptr + offset, narrow(at_add, residual_gradient_ptr.dtype.element_ty), mask=inside)
