"""A max-pool of any window, with no norm before it. SIZE, STRIDE and PADDING are for depth, height and width."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, at_rows, in_depth, in_image, locate, locate_plane, narrow, program_tile
from convweld.runtime.launcher import kernel


@triton.jit
def _apart(
    number: tl.tensor, LINES: tl.constexpr, PLACES: tl.constexpr, HAS_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The plane, line and place that have this number in a box."""
    line = number // PLACES
    plane = line // LINES if HAS_DEPTH else 0
    return plane, line - plane * LINES, number % PLACES


@triton.jit
def _tap_number(behind: tl.tensor, down: tl.tensor, across: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (behind * SIZE[1] + down) * SIZE[2] + across


@kernel
def max_pool(
    x_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    x_pitch: tl.int32,
    out_pitch: tl.int32,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_depth: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    HAS_DEPTH: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads x (overlapping windows meet in the caches), and writes the pooled map and which tap won. One tile a program,
    # with TAPS loads in flight. As in PyTorch, the first of equals wins, or the last NaN.
    if not HAS_DEPTH:
        depth, out_depth = 1, 1
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    image, top, left = locate(row, out_height, out_width, by_height, by_width)
    sample, front = locate_plane(image, out_depth, by_depth, HAS_DEPTH)
    front, top, left = front * STRIDE[0] - PADDING[0], top * STRIDE[1] - PADDING[1], left * STRIDE[2] - PADDING[2]
    best = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    first = _tap_number(tl.maximum(-front, 0), tl.maximum(-top, 0), tl.maximum(-left, 0), SIZE)
    winner = tl.broadcast_to(first, best.shape)
    COUNT: tl.constexpr = SIZE[0] * SIZE[1] * SIZE[2]
    for start in range(0, COUNT, TAPS):
        for step in tl.static_range(TAPS):
            tap = start + step
            behind, down, across = _apart(tap, SIZE[1], SIZE[2], HAS_DEPTH)
            plane, line, place = front + behind, top + down, left + across
            present = inside & (in_depth(plane, depth) & in_image(line, place, height, width) & (tap < COUNT))
            at = at_rows(x_ptr, ((sample * depth + plane) * height + line) * width + place, x_pitch, channel, ALIGN)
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
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_depth: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    HAS_DEPTH: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the pooled gradient, the winners and the gradient so far, z, and writes the input's. Each pixel gathers from
    # the windows that hold it, so there are no atomics. One tile a program.
    if not HAS_DEPTH:
        depth, out_depth = 1, 1
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    image, line, place = locate(row, height, width, by_height, by_width)
    sample, plane = locate_plane(image, depth, by_depth, HAS_DEPTH)
    plane, line, place = plane + PADDING[0], line + PADDING[1], place + PADDING[2]
    AHEAD: tl.constexpr = (SIZE[0] + STRIDE[0] - 1) // STRIDE[0]
    ABOVE: tl.constexpr = (SIZE[1] + STRIDE[1] - 1) // STRIDE[1]
    BEFORE: tl.constexpr = (SIZE[2] + STRIDE[2] - 1) // STRIDE[2]
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    if z_ptr is not None:
        total = tl.load(at_rows(z_ptr, row, z_pitch, channel, ALIGN), mask=inside, other=0.0).to(tl.float32)
    for start in range(0, AHEAD * ABOVE * BEFORE, TAPS):
        for step in tl.static_range(TAPS):
            ahead, above, before = _apart(start + step, ABOVE, BEFORE, HAS_DEPTH)
            front, top, left = plane // STRIDE[0] - ahead, line // STRIDE[1] - above, place // STRIDE[2] - before
            behind, down, across = plane - front * STRIDE[0], line - top * STRIDE[1], place - left * STRIDE[2]
            exists = in_depth(front, out_depth) & in_image(top, left, out_height, out_width)
            covers = inside & (exists & (behind < SIZE[0]) & (down < SIZE[1]) & (across < SIZE[2]))
            window = ((sample * out_depth + front) * out_height + top) * out_width + left
            winner = tl.load(at_rows(winner_ptr, window, channels, channel, ALIGN), mask=covers, other=0)
            gradient = tl.load(at_rows(gradient_ptr, window, x_pitch, channel, ALIGN), mask=covers, other=0.0)
            won = winner.to(tl.int32) == _tap_number(behind, down, across, SIZE)
            total = tl.where(won, total + gradient.to(tl.float32), total)
    tl.store(at_rows(out_ptr, row, out_pitch, channel, ALIGN), narrow(total, out_ptr.dtype.element_ty), mask=inside)
