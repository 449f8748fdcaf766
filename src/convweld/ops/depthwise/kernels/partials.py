"""The weight gradient's two steps. Programs write float32 [parts, channels, slots], and one kernel adds the parts.

A channel's slots are its taps, then its bias, padded to a multiple of 8. The order of every sum is fixed.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import narrow
from convweld.runtime.launcher import kernel


@triton.constexpr_function
def _halvings(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def sum_lanes(values: tl.tensor) -> tl.tensor:
    """[lanes, n] -> [n]. Halving by `split` moves a wide tile through shared memory without `sum`'s bank conflicts."""
    if values.shape[1] >= 64:
        values = tl.trans(values)
        for _ in tl.static_range(_halvings(values.shape[1])):
            even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
            values = even + odd
        return tl.reshape(values, (values.shape[0],))
    else:
        return tl.sum(values, axis=0)


@triton.jit
def sum_eight(totals: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """Eight [lanes, channels] tiles -> [channels, 8], in one reduction."""
    even = tl.join(tl.join(totals[FIRST], totals[FIRST + 4]), tl.join(totals[FIRST + 2], totals[FIRST + 6]))
    odd = tl.join(tl.join(totals[FIRST + 1], totals[FIRST + 5]), tl.join(totals[FIRST + 3], totals[FIRST + 7]))
    sums = sum_lanes(tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1] * 8)))
    return tl.reshape(sums, (even.shape[1], 8))


@triton.jit
def store_eight(slots_ptr: tl.tensor, inside: tl.tensor, totals: tl.tuple, FIRST: tl.constexpr) -> None:
    """Sum eight [lanes, channels] tiles over their lanes. Pointers and mask are [channels]."""
    sums = sum_eight(totals, FIRST)
    tl.store(slots_ptr[:, None] + tl.arange(0, 8)[None, :], sums, mask=inside[:, None])


@kernel
def depthwise_add_parts(
    partial_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    parts: tl.int32,
    channels: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    TAPS: tl.constexpr,
    ROW_TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    inside = at < channels * SLOTS
    total = tl.zeros((BLOCK_PARTS, BLOCK_SLOTS), tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[:, None]
        total += tl.load(partial_ptr + part * (channels * SLOTS) + at, mask=(part < parts) & inside, other=0.0)
    sums = tl.sum(total, axis=0)
    channel, slot = at // SLOTS, (at % SLOTS).to(tl.int32)
    if dw_ptr is not None:
        dw_at = dw_ptr + channel * channel_stride + slot // ROW_TAPS * row_stride + slot % ROW_TAPS * column_stride
        tl.store(dw_at, narrow(sums, dw_ptr.dtype.element_ty), mask=inside & (slot < TAPS))
    if db_ptr is not None:
        tl.store(db_ptr + channel, narrow(sums, db_ptr.dtype.element_ty), mask=inside & (slot == TAPS))
