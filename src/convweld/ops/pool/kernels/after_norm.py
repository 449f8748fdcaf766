"""Norm, activation and max-pool in one pass each way, so that the large activated map is never stored."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, in_image, locate, narrow, pitch_of, program_tile
from convweld.ops.elementwise.kernels.activations import activate, through_activation
from convweld.ops.norm.kernels.backward import load_terms, through_norm
from convweld.ops.norm.kernels.statistics import load_norm, normalize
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
    OUT_PITCH: tl.constexpr,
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
    # Through a rising activation, the largest output is that of the largest y, or under a negative scale the least.
    RISING: tl.constexpr = ACT[0] == "relu" or ACT[0] == "relu6" or ACT[0] == "none"
    direction = tl.where(norm[1] > 0.0, 1.0, tl.where(norm[1] < 0.0, -1.0, norm[1]))
    best = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    winning_y = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    winner = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.int32)
    for down in tl.static_range(tl.constexpr(SIZE[0])):
        for across in tl.static_range(tl.constexpr(SIZE[1])):
            present = in_image(top + down, left + across, height, width)
            tap_ptr = corner_ptr + (down * width + across).to(tl.int64) * channels
            y = tl.load(tap_ptr, mask=inside & present, other=0.0).to(tl.float32)
            rank = y * direction if RISING else activate(normalize(y, norm), ACT)
            rank += tl.where(present, 0.0, float("-inf"))
            wins = rank > best  # the first of equals, as in PyTorch
            best = tl.maximum(best, rank, propagate_nan=tl.PropagateNan.ALL)
            winning_y = tl.where(wins, y, winning_y)
            winner = tl.where(wins, down * SIZE[1] + across, winner)
    winning_y = tl.where(best > float("-inf"), winning_y, best * direction)  # a NaN or an infinity still shows
    best = activate(normalize(winning_y, norm), ACT)
    offset = row.to(tl.int64) * channels + channel
    destination = row.to(tl.int64) * pitch_of(channels, OUT_PITCH) + channel
    tl.store(out_ptr + destination, narrow(best, out_ptr.dtype.element_ty), mask=inside)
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
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y, the pooled gradient and the winners, and writes y's gradient. A row here is a cell of STRIDE × STRIDE
    # pixels of the padded map. They gather from the same few windows, which are loaded once, so there are no atomics.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    cell_lines, cell_places = tl.cdiv(height + PADDING[0], STRIDE[0]), tl.cdiv(width + PADDING[1], STRIDE[1])
    sample, line, place = locate(row, cell_lines, cell_places, by_height, by_width)
    ABOVE: tl.constexpr = (SIZE[0] + STRIDE[0] - 1) // STRIDE[0]
    BEFORE: tl.constexpr = (SIZE[1] + STRIDE[1] - 1) // STRIDE[1]
    windows: tl.tuple = ()
    for above in tl.static_range(ABOVE):
        for before in tl.static_range(BEFORE):
            covers = inside & in_image(line - above, place - before, out_height, out_width)
            at = ((sample * out_height + line - above) * out_width + place - before).to(tl.int64) * channels + channel
            winner = tl.load(winner_ptr + at, mask=covers, other=0)
            windows += ((winner, tl.load(gradient_ptr + at, mask=covers, other=0.0)),)
    pixels: tl.tuple = ()
    for down in tl.static_range(tl.constexpr(STRIDE[0])):
        for across in tl.static_range(tl.constexpr(STRIDE[1])):
            top, left = line * STRIDE[0] + (down - PADDING[0]), place * STRIDE[1] + (across - PADDING[1])
            present = inside & in_image(top, left, height, width)
            pixel = ((sample * height + top) * width + left).to(tl.int64)
            stored_y = tl.load(y_ptr + (pixel * channels + channel), mask=present, other=0.0)
            pixels += ((pixel * pitch_of(channels, OUT_PITCH) + channel, present, stored_y),)
    norm = load_norm(statistics_ptr, channel, channels)
    terms = load_terms(terms_ptr, channel, channels)
    for down in tl.static_range(tl.constexpr(STRIDE[0])):
        for across in tl.static_range(tl.constexpr(STRIDE[1])):
            gradient = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
            for tap_down in tl.static_range(down, tl.constexpr(SIZE[0]), tl.constexpr(STRIDE[0])):
                for tap_across in tl.static_range(across, tl.constexpr(SIZE[1]), tl.constexpr(STRIDE[1])):
                    winner, pooled = windows[tap_down // STRIDE[0] * BEFORE + tap_across // STRIDE[1]]
                    won = winner.to(tl.int32) == tap_down * SIZE[1] + tap_across
                    gradient = tl.where(won, gradient + pooled.to(tl.float32), gradient)
            at, present, stored_y = pixels[down * STRIDE[1] + across]
            y = stored_y.to(tl.float32)
            at_y = through_norm(through_activation(gradient, normalize(y, norm), ACT), y, norm, terms)
            tl.store(y_gradient_ptr + at, narrow(at_y, y_gradient_ptr.dtype.element_ty), mask=present)
