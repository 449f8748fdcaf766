"""out = (factor · act(norm(y))) W."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, merge_moments, narrow, narrow_in_pairs, pitch_of, store_moments
from convweld.ops.elementwise.kernels.activations import activate
from convweld.ops.norm.kernels.segments import segment_of
from convweld.ops.norm.kernels.statistics import load_norm, normalize
from convweld.ops.squeeze_excite.kernels.maps import of_sample
from convweld.runtime.launcher import kernel


@triton.jit
def _sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 0, keep_dims=True)


@kernel
def prologue_forward(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    values_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    sample_rows: tl.int32,
    cuts: tl.int32,
    table_pitch: tl.int32,
    factors: tl.int32,
    ACT: tl.constexpr,
    FILTERS: tl.constexpr,
    Y_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
) -> None:
    # Reads y and writes the output once. A program has all the filters, so each element is activated once, and takes
    # every `cuts`-th tile of a segment's rows. One pipeline runs over its tiles and their chunks of channels.
    channels = aligned(channels, 8)
    pitch, chunks = pitch_of(channels, Y_PITCH), tl.cdiv(channels, BLOCK_CHANNELS)
    sample, place, begin, end = segment_of(tl.program_id(0), cuts, rows, sample_rows, values_ptr is not None)
    begin += place * BLOCK_ROWS
    step, filter = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_FILTERS)[None, :]
    lane = tl.arange(0, BLOCK_CHANNELS)
    count, mean, m2 = 0.0, tl.zeros((1, BLOCK_FILTERS), tl.float32), tl.zeros((1, BLOCK_FILTERS), tl.float32)
    gaps = tl.zeros((BLOCK_ROWS, BLOCK_FILTERS), tl.float32)
    squares = gaps
    for start in tl.range(begin, end, cuts * BLOCK_ROWS, flatten=True, num_stages=STAGES):
        present = step < end - start
        total = tl.zeros((BLOCK_FILTERS, BLOCK_ROWS) if TRANSPOSED else (BLOCK_ROWS, BLOCK_FILTERS), tl.float32)
        for chunk in range(chunks):
            channel = chunk * BLOCK_CHANNELS + lane[None, :]
            at = y_ptr + tl.cast(start, tl.int64) * pitch + (step * pitch + channel)
            y = tl.load(at, mask=present & (channel < channels), other=0.0).to(tl.float32)
            x = activate(normalize(y, load_norm(statistics_ptr, channel, channels)), ACT)
            if values_ptr is not None:
                x *= of_sample(values_ptr, sample, table_pitch, factors, channel, channels)
            x = narrow(x, y_ptr.dtype.element_ty)
            inner = chunk * BLOCK_CHANNELS + lane[:, None]
            w = tl.load(w_ptr + filter * channels + inner, mask=(filter < FILTERS) & (inner < channels), other=0.0)
            total = dot(tl.trans(w), tl.trans(x), total, False) if TRANSPOSED else dot(x, w, total, False)
        out = narrow_in_pairs(tl.trans(total) if TRANSPOSED else total, out_ptr.dtype.element_ty)
        at = out_ptr + tl.cast(start, tl.int64) * FILTERS + (step * FILTERS + filter)
        tl.store(at, out, mask=present & (filter < FILTERS))
        if moments_ptr is not None:  # of the output as stored
            stored, tile_count = out.to(tl.float32), tl.minimum(end - start, BLOCK_ROWS).to(tl.float32)
            if TRANSPOSED:  # a filter's pixels lie in few threads, so each tile can be summed
                tile_mean = _sum(tl.where(present, stored, 0.0)) / tile_count
                gap = tl.where(present, stored - tile_mean, 0.0)
                count, mean, m2 = merge_moments(count, mean, m2, tile_count, tile_mean, _sum(gap * gap))
            else:  # the sums stay in registers, around the first tile's mean
                if start == begin:
                    mean = _sum(tl.where(present, stored, 0.0)) / tile_count
                gap = tl.where(present, stored - mean, 0.0)
                count, gaps, squares = count + tile_count, gaps + gap, squares + gap * gap
    if moments_ptr is not None:
        if not TRANSPOSED:
            gap_sum = _sum(gaps)
            mean, m2 = mean + gap_sum / count, _sum(squares) - gap_sum * (gap_sum / count)
        store_moments(moments_ptr, tl.program_id(0), filter, FILTERS, count, mean, m2)
