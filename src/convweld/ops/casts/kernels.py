"""A launch for each weight would take longer than its copy does."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import SIZE_FACTOR, narrow, of_slot, size_of_slot
from convweld.runtime.launcher import kernel


@triton.jit
def _cast(source_ptr: tl.tensor, target_ptr: tl.tensor, inside: tl.tensor) -> None:
    tl.store(
        target_ptr, narrow(tl.load(source_ptr, mask=inside).to(tl.float32), target_ptr.dtype.element_ty), mask=inside
    )


@kernel
def cast_weights(
    source_ptrs: tl.tuple,
    target_ptrs: tl.tuple,
    first_programs: tl.tuple,
    channel_counts: tl.tuple,
    tap_counts: tl.tuple,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    # Reads each weight as [filters, channels, taps], and writes it as [filters, taps, channels], once. A program turns
    # some of a filter's channels in shared memory. A weight that keeps its order is one filter with one tap.
    # Every address has a stride that comes at run time, so no access is wide, and a weight may lie anywhere.
    slot = 0
    for later in tl.static_range(1, len(first_programs)):
        slot = tl.where(tl.program_id(0) >= first_programs[later] // SIZE_FACTOR, later, slot)
    source_ptr, target_ptr = of_slot(source_ptrs, slot), of_slot(target_ptrs, slot)
    channels, taps = size_of_slot(channel_counts, slot), size_of_slot(tap_counts, slot)
    part = tl.program_id(0) - size_of_slot(first_programs, slot)
    if taps == 1:
        element = part * BLOCK_ELEMENTS + tl.arange(0, BLOCK_ELEMENTS)
        _cast(source_ptr + element * taps, target_ptr + element * taps, element < channels)
    else:
        tiles = tl.cdiv(channels, BLOCK_CHANNELS)
        filter, channel = part // tiles, part % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
        for first in range(0, taps, BLOCK_TAPS):
            tap = first + tl.arange(0, BLOCK_TAPS)[:, None]
            at = source_ptr + ((filter * channels + channel) * taps + tap)
            _cast(at, target_ptr + ((filter * taps + tap) * channels + channel), (channel < channels) & (tap < taps))
