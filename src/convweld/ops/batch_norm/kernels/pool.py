"""Norm, activation and max-pool in one pass each way, so that the large activated map is never stored."""

import triton.language as tl

from convweld.ops.batch_norm.kernels.backward import through_norm
from convweld.ops.batch_norm.kernels.elementwise import (
    activate,
    load_norm,
    normalize,
    program_tile,
    through_activation,
)
from convweld.ops.common.kernels import aligned, locate, narrow
from convweld.runtime.launcher import kernel


@kernel
def norm_pool(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    winning_y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y (overlapping windows meet in the caches) and writes the pooled map. For backward it also writes which tap
    # won, a byte, and that tap's y, from which the gradient's sums come at the pooled size. One tile a program.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    sample, top, left = locate(row, out_height, out_width, by_height, by_width)
    top, left = top * STRIDE[0] - PADDING[0], left * STRIDE[1] - PADDING[1]
    corner_ptr = y_ptr + ((sample * height + top) * width + left).to(tl.int64) * channels + channel
    norm = load_norm(statistics_ptr, channel, channels)
    best = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    winning_y = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    winner = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.int32)
    for down in tl.static_range(tl.constexpr(SIZE[0])):
        for across in tl.static_range(tl.constexpr(SIZE[1])):
            present = (top + down >= 0) & (top + down < height) & (left + across >= 0) & (left + across < width)
            tap_ptr = corner_ptr + (down * width + across).to(tl.int64) * channels
            y = tl.load(tap_ptr, mask=inside & present, other=0.0).to(tl.float32)
            value = activate(normalize(y, norm), ACT)
            wins = present & ((value > best) | (value != value))  # as in PyTorch: the first of equals, and any NaN
            best = tl.where(wins, value, best)
            winning_y = tl.where(wins, y, winning_y)
            winner = tl.where(wins, down * SIZE[1] + across, winner)
    offset = row.to(tl.int64) * channels + channel
    tl.store(out_ptr + offset, narrow(best, out_ptr.dtype.element_ty), mask=inside)
    if winner_ptr is not None:
        tl.store(winner_ptr + offset, winner.to(tl.uint8), mask=inside)
        tl.store(winning_y_ptr + offset, narrow(winning_y, winning_y_ptr.dtype.element_ty), mask=inside)


@kernel
def norm_pool_input_gradient(
    gradient_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    y_gradient_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y, the pooled gradient and the winners, and writes y's gradient. A tile of inputs a program: each gathers
    # from the windows that cover it, so there are no atomics.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    offset = row.to(tl.int64) * channels + channel
    y = tl.load(y_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    sample, down, across = locate(row, height, width, by_height, by_width)
    down, across = down + PADDING[0], across + PADDING[1]
    gradient = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for above in tl.static_range(tl.constexpr((SIZE[0] + STRIDE[0] - 1) // STRIDE[0])):
        for before in tl.static_range(tl.constexpr((SIZE[1] + STRIDE[1] - 1) // STRIDE[1])):
            out_down, tap_down = down // STRIDE[0] - above, down % STRIDE[0] + above * STRIDE[0]
            out_across, tap_across = across // STRIDE[1] - before, across % STRIDE[1] + before * STRIDE[1]
            covers = (out_down >= 0) & (out_down < out_height) & (tap_down < SIZE[0])
            covers &= (out_across >= 0) & (out_across < out_width) & (tap_across < SIZE[1])
            window = ((sample * out_height + out_down) * out_width + out_across).to(tl.int64) * channels + channel
            winner = tl.load(winner_ptr + window, mask=inside & covers, other=0).to(tl.int32)
            pooled = tl.load(gradient_ptr + window, mask=inside & covers, other=0.0).to(tl.float32)
            gradient += tl.where(winner == tap_down * SIZE[1] + tap_across, pooled, 0.0)
    norm = load_norm(statistics_ptr, channel, channels)
    at_y = through_norm(through_activation(gradient, normalize(y, norm), ACT), y, norm, terms_ptr, channel, channels)
    tl.store(y_gradient_ptr + offset, narrow(at_y, y_gradient_ptr.dtype.element_ty), mask=inside)
