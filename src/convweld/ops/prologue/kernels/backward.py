"""Both passes make g = dy Wᵀ, the gradient at the layer's input, from the thin dy. That costs less than storing g and
reading it twice.

A segment's rows are cut into `cuts` pieces, each of every `cuts`-th tile. The grid's second axis shares the pieces out.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow_in_pairs, pitch_of
from convweld.ops.conv.kernels import thin
from convweld.ops.elementwise.kernels.activations import activate, through_activation
from convweld.ops.norm.kernels.backward import load_terms, through_norm
from convweld.ops.norm.kernels.segments import segment_of
from convweld.ops.norm.kernels.statistics import load_norm, normalize
from convweld.ops.squeeze_excite.kernels.maps import of_sample
from convweld.runtime.launcher import kernel


@triton.jit
def _added(sums: tl.tuple, terms: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for index in tl.static_range(len(sums)):
        added += (sums[index] + tl.sum(terms[index], 1, keep_dims=True),)
    return added


@kernel
def prologue_weight_gradient(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    w_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    cuts: tl.int32,
    pieces: tl.int32,
    table_pitch: tl.int32,
    factors: tl.int32,
    ACT: tl.constexpr,
    FILTERS: tl.constexpr,
    Y_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
) -> None:
    # Reads y and dy once. Writes a float32 [filters, channels] part of the weight's gradient for each share, and for
    # each piece the sums that `norm_gradient_sums` takes, or with a gate those of `gate_sums`.
    GATED: tl.constexpr = values_ptr is not None
    channels = aligned(channels, 8)
    channel, step = thin.own_channels(BLOCK_CHANNELS), tl.arange(0, BLOCK_ROWS)[:, None]
    weights = thin.load_weights(w_ptr, channel, channels, (1, channels), FILTERS, BLOCK_FILTERS)
    norm, products = load_norm(statistics_ptr, channel, channels), thin.no_products(weights)
    for piece in range(tl.program_id(1), pieces, tl.num_programs(1)):
        sample, place, begin, end = segment_of(tl.cast(piece, tl.int32), cuts, rows, sample_rows, GATED)
        sums: tl.tuple = (tl.zeros((BLOCK_CHANNELS, 1), tl.float32),) * (5 if GATED else 2)
        if GATED:
            factor = of_sample(values_ptr, sample, table_pitch, factors, channel, channels)
        for start in tl.range(begin + place * BLOCK_ROWS, end, cuts * BLOCK_ROWS, num_stages=STAGES):
            span, present = (tl.cast(start, tl.int32), step, end), tl.trans(step) < end - start
            dy = thin.load_thin(dy_ptr, span, FILTERS, BLOCK_FILTERS)
            gradient = thin.widen(weights, dy)
            y = thin.through_identity(thin.load_wide(y_ptr, span, channel, channels, pitch_of(channels, Y_PITCH)))
            normed = normalize(y, norm)
            x = activate(normed, ACT)
            if y_ptr.dtype.element_ty == tl.float16:  # past the end it could overflow, and meet dy's zeros
                x = tl.where(present, x, 0.0)
            if GATED:
                slope = through_activation(tl.where(present, 1.0, 0.0), normed, ACT)
                centred = slope * (y - norm[0])
                sums = _added(sums, (gradient * x, gradient * slope, gradient * centred, slope, centred))
                x *= factor
            else:
                gradient = through_activation(gradient, normed, ACT)
                sums = _added(sums, (gradient, gradient * (y - norm[0])))
            products = thin.add_products(products, narrow_in_pairs(x, y_ptr.dtype.element_ty), dy)
        at = sums_ptr + tl.cast(piece, tl.int64) * len(sums) * channels + channel
        for index in tl.static_range(len(sums)):
            tl.store(at + index * channels, sums[index], mask=channel < channels)
    part_ptr = parts_ptr + tl.program_id(1).to(tl.int64) * FILTERS * channels
    thin.store_products(part_ptr, products, channel, channels, (1, channels), FILTERS)


@kernel
def prologue_data_gradient(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    values_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    w_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    cuts: tl.int32,
    pieces: tl.int32,
    table_pitch: tl.int32,
    factors: tl.int32,
    ACT: tl.constexpr,
    FILTERS: tl.constexpr,
    Y_PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ONTO_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
) -> None:
    # Reads y and dy again, and writes y's gradient. Last rows first: the sums ended there, so those are still in the
    # L2 cache.
    GATED: tl.constexpr = values_ptr is not None
    channels = aligned(channels, 8)
    channel, step = thin.own_channels(BLOCK_CHANNELS), tl.arange(0, BLOCK_ROWS)[:, None]
    weights = thin.load_weights(w_ptr, channel, channels, (1, channels), FILTERS, BLOCK_FILTERS)
    norm, terms = load_norm(statistics_ptr, channel, channels), load_terms(terms_ptr, channel, channels)
    for piece in range(tl.program_id(1), pieces, tl.num_programs(1)):
        sample, place, begin, end = segment_of(pieces - 1 - piece, cuts, rows, sample_rows, GATED)
        begin += place * BLOCK_ROWS
        tiles = tl.cdiv(end - begin, cuts * BLOCK_ROWS)
        if GATED:
            factor = of_sample(values_ptr, sample, table_pitch, factors, channel, channels)
            of_mean = of_sample(gradients_ptr, sample, table_pitch, 0, channel, channels) / sample_rows
        for tile in tl.range(tiles, num_stages=STAGES):
            span = (begin + (tiles - 1 - tile) * cuts * BLOCK_ROWS, step, end)
            gradient = thin.widen(weights, thin.load_thin(dy_ptr, span, FILTERS, BLOCK_FILTERS))
            y = thin.through_identity(thin.load_wide(y_ptr, span, channel, channels, pitch_of(channels, Y_PITCH)))
            if GATED:
                gradient = gradient * factor + of_mean
            gradient = through_norm(through_activation(gradient, normalize(y, norm), ACT), y, norm, terms)
            if onto_ptr is not None:  # the gradient that y has so far, which may lie in the destination
                gradient += thin.load_wide(onto_ptr, span, channel, channels, pitch_of(channels, ONTO_PITCH))
            at, inside = thin.wide_tile(dx_ptr, span, channel, channels, pitch_of(channels, OUT_PITCH))
            tl.store(at, narrow_in_pairs(gradient, dx_ptr.dtype.element_ty), mask=inside)
