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


@triton.jit
def _slopes_of(slopes_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    if ACT[0] == "prelu":
        return tl.load(slopes_ptr + channel, mask=channel < channels, other=0.0).to(tl.float32)
    elif ACT[0] == "prelu_shared":
        return tl.load(slopes_ptr).to(tl.float32)
    else:
        return tl.zeros((), tl.float32)


@triton.jit
def load_slopes(
    act_ptr: tl.tensor,
    after_ptr: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
) -> tl.tuple:
    """The learned slopes of a tail's two activations. Only a PReLU reads its own."""
    return _slopes_of(act_ptr, channel, channels, ACT), _slopes_of(after_ptr, channel, channels, AFTER)
