"""Where a program works. A segment is a run of rows with statistics of its own: the whole map, or one sample."""

import triton
import triton.language as tl


@triton.jit
def segment_of(
    part: tl.tensor, parts: tl.tensor, rows: tl.tensor, sample_rows: tl.tensor, BY_SAMPLE: tl.constexpr
) -> tl.tuple:
    """For one of all the parts, of which each segment has `parts`: its segment, its place among those, and the
    segment's first row and end."""
    if BY_SAMPLE:
        segment = part // parts
        return segment, part - segment * parts, segment * sample_rows, (segment + 1) * sample_rows
    else:
        return tl.zeros_like(part), part, tl.zeros_like(part), rows


@triton.jit
def table_of(table_ptr: tl.tensor, segment: tl.tensor, ROWS: tl.constexpr, channels: tl.tensor) -> tl.tensor:
    """One segment's share of a [segments, ROWS, channels] table."""
    return table_ptr + segment.to(tl.int64) * ROWS * channels
