"""act(y + bias + residual), and its backward, which takes the bias's gradient on the way."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import (
    aligned,
    at_rows,
    in_depth,
    load_for_rows,
    load_or,
    load_tile,
    locate,
    locate_plane,
    narrow,
    program_tile,
)
from convweld.ops.elementwise.kernels.activations import activate, is_flat, through_activation, through_mask
from convweld.ops.elementwise.kernels.masks import load_mask, store_mask
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _pixel_of(
    row: tl.tensor, rows: tl.tensor, grid: tl.tuple, FACTORS: tl.constexpr, MARGINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The output's pixel for a row of y, and whether there is one. With factors, the row is one phase of y's pixel."""
    PHASES: tl.constexpr = FACTORS[0] * FACTORS[1] * FACTORS[2]
    pixel, present = row, row < rows
    if PHASES > 1:
        depth, height, width, by_depth, by_height, by_width = grid
        image, line, place = locate(row // PHASES, height, width, by_height, by_width)
        pixel, plane = locate_plane(image, depth, by_depth, True)
        phase = row % PHASES
        phases = (phase // (FACTORS[1] * FACTORS[2]), phase // FACTORS[2] % FACTORS[1], phase % FACTORS[2])
        for axis in tl.static_range(3):
            side = grid[axis] * FACTORS[axis] - 2 * MARGINS[axis]
            along = (plane, line, place)[axis] * FACTORS[axis] + phases[axis] - MARGINS[axis]
            pixel, present = pixel * side + along, present & in_depth(along, side)
    return pixel, present


@triton.jit
def _summed(
    y_ptr: tl.tensor,
    bias: tl.tensor,
    residual_ptr: tl.tensor,
    row: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    channels: tl.tensor,
    y_channels: tl.tensor,
) -> tl.tensor:
    value = load_tile(y_ptr, row, channel, inside, y_channels) + bias
    if residual_ptr is not None:
        value += load_tile(residual_ptr, pixel, channel, inside, channels)
    return value


@kernel
def bias_apply(
    y_ptr: tl.tensor,
    bias_ptr: Unaligned,
    residual_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    y_channels: tl.int32,
    pitch: tl.int32,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    FACTORS: tl.constexpr,
    MARGINS: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y and the residual, and writes the output and a bit an element. One tile a program.
    channels, y_channels = aligned(channels, ALIGN), aligned(y_channels, ALIGN)
    part, channel = program_tile(y_channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    pixel, present = _pixel_of(row, rows, (depth, height, width, by_depth, by_height, by_width), FACTORS, MARGINS)
    inside, bias = present & (channel < channels), load_or(bias_ptr, channel, channel < channels, 0.0)
    value = _summed(y_ptr, bias, residual_ptr, row, pixel, channel, inside, channels, y_channels)
    out = narrow(activate(value, ACT), out_ptr.dtype.element_ty)
    tl.store(at_rows(out_ptr, pixel, pitch, channel, ALIGN), out, mask=inside)
    if mask_ptr is not None:
        store_mask(mask_ptr, is_flat(value, ACT), row, rows, y_channels)


@kernel
def bias_gradient(
    gradient_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bias_ptr: Unaligned,
    residual_ptr: tl.tensor,
    y_gradient_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    activated_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    y_channels: tl.int32,
    pitch: tl.int32,
    parts: tl.int32,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    FACTORS: tl.constexpr,
    MARGINS: tl.constexpr,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the gradient, and the mask or forward's operands. Writes y's gradient, with zeros in its padding, and
    # [parts, channels] sums. Each program takes every `parts`-th tile of rows and keeps its sums in registers.
    # If the next layer did not keep forward's output, that is written again.
    channels, y_channels = aligned(channels, ALIGN), aligned(y_channels, ALIGN)
    part, channel = program_tile(y_channels, BLOCK_CHANNELS)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    bias = load_for_rows(bias_ptr, channel, channels, 0.0, BLOCK_ROWS)
    for start in tl.range(part * BLOCK_ROWS, rows, parts * BLOCK_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        pixel, present = _pixel_of(row, rows, (depth, height, width, by_depth, by_height, by_width), FACTORS, MARGINS)
        inside = present & (channel < channels)
        gradient = load_tile(gradient_ptr, pixel, channel, inside, aligned(pitch, ALIGN))
        if mask_ptr is not None:
            gradient = through_mask(gradient, load_mask(mask_ptr, row, rows, y_channels, BLOCK_CHANNELS), ACT)
        elif y_ptr is not None:
            value = _summed(y_ptr, bias, residual_ptr, row, pixel, channel, inside, channels, y_channels)
            gradient = tl.where(inside, through_activation(gradient, value, ACT), 0.0)
            if activated_ptr is not None:
                activated = narrow(activate(value, ACT), activated_ptr.dtype.element_ty)
                tl.store(at_rows(activated_ptr, pixel, channels, channel, ALIGN), activated, mask=inside)
        else:  # the activation is linear
            gradient = through_activation(gradient, gradient, ACT)
        sums += gradient
        if y_gradient_ptr is not None:
            at, stored = at_rows(y_gradient_ptr, row, y_channels, channel, ALIGN), (row < rows) & (channel < y_channels)
            tl.store(at, narrow(gradient, y_gradient_ptr.dtype.element_ty), mask=stored)
    if sums_ptr is not None:
        at = sums_ptr + part.to(tl.int64) * channels + channel
        tl.store(at, tl.sum(sums, 0, keep_dims=True), mask=channel < channels)
