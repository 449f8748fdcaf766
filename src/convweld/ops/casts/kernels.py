"""A launch for each weight would take longer than its copy does."""

import triton.language as tl

from convweld.ops.common.kernels import SIZE_FACTOR, narrow, of_slot, size_of_slot
from convweld.runtime.launcher import kernel


@kernel
def cast_weights(
    source_ptrs: tl.tuple,
    target_ptrs: tl.tuple,
    first_programs: tl.tuple,
    window_counts: tl.tuple,
    channel_counts: tl.tuple,
    tap_counts: tl.tuple,
    BLOCK_WINDOWS: tl.constexpr,
) -> None:
    # Reads each weight as [filters, channels, taps], and writes it as [filters, taps, channels], once. A program takes
    # a run of windows, each the taps of one channel of one filter, and the L1 cache serves all taps but the first.
    # No access is wider than an element, so a weight may lie at any address.
    slot = 0
    for later in tl.static_range(1, len(first_programs)):
        slot = tl.where(tl.program_id(0) >= first_programs[later] // SIZE_FACTOR, later, slot)
    source_ptr, target_ptr = of_slot(source_ptrs, slot), of_slot(target_ptrs, slot)
    windows, channels = size_of_slot(window_counts, slot), size_of_slot(channel_counts, slot)
    taps = size_of_slot(tap_counts, slot)
    window = (tl.program_id(0) - size_of_slot(first_programs, slot)) * BLOCK_WINDOWS + tl.arange(0, BLOCK_WINDOWS)
    place = window
    if taps > 1:
        place += window // channels * (taps - 1) * channels
    for tap in range(taps):
        value = tl.load(source_ptr + (window * taps + tap), mask=window < windows).to(tl.float32)
        at = target_ptr + (place + tap * channels)
        tl.store(at, narrow(value, target_ptr.dtype.element_ty), mask=window < windows)
