"""The repacking that lets an image's few channels fill the tensor cores."""

import triton.language as tl

from convweld.ops.common.kernels import locate, narrow
from convweld.runtime.launcher import Unaligned, kernel


@kernel
def conv_pack_stem(
    source_ptr: Unaligned,
    packed_ptr: tl.tensor,
    sample_stride: tl.int64,
    channel_stride: tl.int64,
    down_stride: tl.int64,
    across_stride: tl.int64,
    rows: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    packed_height: tl.int32,
    packed_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    PIXEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    # Reads images, or filters, of any dtype and strides. Writes them channels-last with PIXEL channels and a border of
    # zeros, so that a filter's whole line is one run of memory that needs no mask. A thread moves whole pixels.
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, PIXEL)[None, :]
    sample, down, across = locate(row, packed_height, packed_width, by_height, by_width)
    down, across = down - top, across - left
    present = (row < rows) & (down >= 0) & (down < height) & (across >= 0) & (across < width)
    at = source_ptr + sample.to(tl.int64) * sample_stride + down.to(tl.int64) * down_stride
    at += across.to(tl.int64) * across_stride + channel.to(tl.int64) * channel_stride
    value = tl.load(at, mask=present & (channel < channels), other=0.0).to(tl.float32)
    offset = row.to(tl.int64) * PIXEL + channel
    tl.store(packed_ptr + offset, narrow(value, packed_ptr.dtype.element_ty), mask=row < rows)
