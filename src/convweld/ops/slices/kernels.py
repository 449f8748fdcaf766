"""A copy or a sum of channel slices. PyTorch's own loses its wide loads where a tensor is not dense."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, at_rows, narrow, program_tile
from convweld.runtime.launcher import kernel


@kernel
def slice_move(
    x_ptr: tl.tensor,
    z_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    x_pitch: tl.int32,
    x_first: tl.int32,
    z_pitch: tl.int32,
    z_first: tl.int32,
    out_pitch: tl.int32,
    out_first: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads x and z once and writes their sum, which may take z's place. One tile a program.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside = (row < rows) & (channel < channels)
    if x_ptr is None:
        value = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    else:
        x_at = at_rows(x_ptr + aligned(x_first, ALIGN), row, x_pitch, channel, ALIGN)
        value = tl.load(x_at, mask=inside, other=0.0).to(tl.float32)
    if z_ptr is not None:
        z_at = at_rows(z_ptr + aligned(z_first, ALIGN), row, z_pitch, channel, ALIGN)
        value += tl.load(z_at, mask=inside, other=0.0).to(tl.float32)
    out_at = at_rows(out_ptr + aligned(out_first, ALIGN), row, out_pitch, channel, ALIGN)
    tl.store(out_at, narrow(value, out_ptr.dtype.element_ty), mask=inside)
