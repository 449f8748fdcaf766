"""Device functions that read the small operands of a norm's tail."""

import triton
import triton.language as tl


@triton.jit
def load_scale(
    scale_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    sample_rows: tl.tensor,
    BY_CHANNEL: tl.constexpr,
) -> tl.tensor:
    """A tile's factors, from [samples] or from [samples, channels]. Most rows of a tile share theirs, in the cache."""
    if BY_CHANNEL:
        at = scale_ptr + (row // sample_rows).to(tl.int64) * channels + channel
        return tl.load(at, mask=(row < rows) & (channel < channels), other=0.0).to(tl.float32)
    else:
        return tl.load(scale_ptr + row // sample_rows, mask=row < rows, other=0.0).to(tl.float32)
