"""A max-pool of any window, with no norm before it."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, at_rows, in_image, locate, narrow, program_tile
from convweld.runtime.launcher import kernel


@kernel
def max_pool(
    x_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    x_pitch: tl.int32,
    out_pitch: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads x (overlapping windows meet in the caches), and writes the pooled map and which tap won. One tile a program,
    # with TAPS loads in flight. As in PyTorch, the first of equals wins, or the last NaN.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    sample, top, left = locate(row, out_height, out_width, by_height, by_width)
    top, left = top * STRIDE[0] - PADDING[0], left * STRIDE[1] - PADDING[1]
    best = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    winner = tl.broadcast_to(tl.maximum(-top, 0) * SIZE[1] + tl.maximum(-left, 0), best.shape)
    for start in range(0, SIZE[0] * SIZE[1], TAPS):
        for step in tl.static_range(TAPS):
            tap = start + step
            line, place = top + tap // SIZE[1], left + tap % SIZE[1]
            present = inside & (in_image(line, place, height, width) & (tap < SIZE[0] * SIZE[1]))
            at = at_rows(x_ptr, (sample * height + line) * width + place, x_pitch, channel, ALIGN)
            x = tl.load(at, mask=present, other=float("-inf")).to(tl.float32)
            wins = (x > best) | (x != x)
            best, winner = tl.where(wins, x, best), tl.where(wins, tap, winner)
    tl.store(at_rows(out_ptr, row, out_pitch, channel, ALIGN), narrow(best, out_ptr.dtype.element_ty), mask=inside)
    if winner_ptr is not None:
        tl.store(at_rows(winner_ptr, row, channels, channel, ALIGN), winner, mask=inside)


@kernel
def max_pool_input_gradient(
    gradient_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    z_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    x_pitch: tl.int32,
    z_pitch: tl.int32,
    out_pitch: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the pooled gradient, the winners and the gradient so far, z, and writes the input's. Each pixel gathers from
    # the windows that hold it, so there are no atomics. One tile a program.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    sample, line, place = locate(row, height, width, by_height, by_width)
    line, place = line + PADDING[0], place + PADDING[1]
    ABOVE: tl.constexpr = (SIZE[0] + STRIDE[0] - 1) // STRIDE[0]
    BEFORE: tl.constexpr = (SIZE[1] + STRIDE[1] - 1) // STRIDE[1]
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    if z_ptr is not None:
        total = tl.load(at_rows(z_ptr, row, z_pitch, channel, ALIGN), mask=inside, other=0.0).to(tl.float32)
    for start in range(0, ABOVE * BEFORE, TAPS):
        for step in tl.static_range(TAPS):
            top, left = line // STRIDE[0] - (start + step) // BEFORE, place // STRIDE[1] - (start + step) % BEFORE
            down, across = line - top * STRIDE[0], place - left * STRIDE[1]
            covers = inside & (in_image(top, left, out_height, out_width) & (down < SIZE[0]) & (across < SIZE[1]))
            window = (sample * out_height + top) * out_width + left
            winner = tl.load(at_rows(winner_ptr, window, channels, channel, ALIGN), mask=covers, other=0)
            gradient = tl.load(at_rows(gradient_ptr, window, x_pitch, channel, ALIGN), mask=covers, other=0.0)
            total = tl.where(winner.to(tl.int32) == down * SIZE[1] + across, total + gradient.to(tl.float32), total)
    tl.store(at_rows(out_ptr, row, out_pitch, channel, ALIGN), narrow(total, out_ptr.dtype.element_ty), mask=inside)
