"""Device functions for a 1×1 layer between a wide map and a thin one, where a program holds a few of the wide map's
channels and all of the thin one's.

A wide tile is [channels, rows]. A thread then holds many pixels of two channels, so its factors and sums take few
registers, and the tile goes from one product into the next with no trip through shared memory. The thin side is a
tuple of chunks, since a block's side must be a power of two.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import dot, narrow


@triton.jit
def load_weights(
    w_ptr: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    strides: tl.tuple,
    THIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """[channels, BLOCK] chunks. The weight's strides are along the wide side and the thin one."""
    chunks: tl.tuple = ()
    for first in tl.static_range(0, THIN, BLOCK):
        lane = first + tl.arange(0, BLOCK)[None, :]
        at = w_ptr + channel * strides[0] + lane * strides[1]
        chunks += (tl.load(at, mask=(channel < channels) & (lane < THIN), other=0.0),)
    return chunks


@triton.jit
def load_thin(map_ptr: tl.tensor, span: tl.tuple, THIN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """[rows, BLOCK] chunks, zero outside the map. `span` is the first row, the [rows, 1] steps from it, and the end."""
    start, step, end = span
    chunks: tl.tuple = ()
    for first in tl.static_range(0, THIN, BLOCK):
        lane = first + tl.arange(0, BLOCK)[None, :]
        at = map_ptr + start.to(tl.int64) * THIN + (step * THIN + lane)
        chunks += (tl.load(at, mask=(step < end - start) & (lane < THIN), other=0.0),)
    return chunks


@triton.jit
def wide_tile(
    map_ptr: tl.tensor, span: tl.tuple, channel: tl.tensor, channels: tl.tensor, pitch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[channels, rows] pointers, and which are inside the map."""
    start, step, end = span
    step = tl.trans(step)
    return map_ptr + start.to(tl.int64) * pitch + (step * pitch + channel), (step < end - start) & (channel < channels)


@triton.jit
def load_wide(
    map_ptr: tl.tensor, span: tl.tuple, channel: tl.tensor, channels: tl.tensor, pitch: tl.tensor
) -> tl.tensor:
    at, inside = wide_tile(map_ptr, span, channel, channels, pitch)
    return tl.load(at, mask=inside, other=0.0)


@triton.jit
def through_identity(wide: tl.tensor) -> tl.tensor:
    """The tile in float32, laid out as a product is. An infinity or NaN spreads over its channels.

    Triton leaves a tile that reaches a product only through arithmetic out of the pipeline, and does that twice.
    """
    lane = tl.arange(0, wide.shape[0])
    identity = narrow(tl.where(lane[:, None] == lane[None, :], 1.0, 0.0), wide.dtype)
    return dot(identity, wide, tl.zeros(wide.shape, tl.float32), False)


@triton.jit
def widen(weights: tl.tuple, thin: tl.tuple) -> tl.tensor:
    """The wide tile that the weights make of the thin rows."""
    total = tl.zeros((weights[0].shape[0], thin[0].shape[0]), tl.float32)
    for chunk in tl.static_range(len(weights)):
        total = dot(weights[chunk], tl.trans(thin[chunk]), total, False)
    return total


@triton.jit
def no_products(weights: tl.tuple) -> tl.tuple:
    return (tl.zeros(weights[0].shape, tl.float32),) * len(weights)


@triton.jit
def add_products(totals: tl.tuple, wide: tl.tensor, thin: tl.tuple) -> tl.tuple:
    """These rows' share of the weight's gradient."""
    added: tl.tuple = ()
    for chunk in tl.static_range(len(totals)):
        added += (dot(wide, thin[chunk], totals[chunk], False),)
    return added


@triton.jit
def store_products(
    part_ptr: tl.tensor,
    totals: tl.tuple,
    channel: tl.tensor,
    channels: tl.tensor,
    strides: tl.tuple,
    THIN: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = totals[0].shape[1]
    for chunk in tl.static_range(len(totals)):
        lane = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
        at = part_ptr + channel * strides[0] + lane * strides[1]
        tl.store(at, totals[chunk], mask=(channel < channels) & (lane < THIN))


@triton.jit
def own_channels(BLOCK_CHANNELS: tl.constexpr) -> tl.tensor:
    """[channels, 1], by the grid's first axis. Neighbours share the thin rows through the L2 cache."""
    return tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[:, None]
