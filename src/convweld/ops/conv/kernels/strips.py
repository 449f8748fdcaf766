"""Products and moments for kernels that hold a strip of output columns, and walk down its lines.

Triton waits for each product that another adds onto, so products are few and large. Their sides join several taps,
and are cut into CHUNKS: pairs of a start and a length that is a power of two.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import dot, store_moments


@triton.jit
def _product(windows: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """Windows that have no weights are left out."""
    total = tl.zeros((windows[0].shape[0], weights[0].shape[1]), tl.float32)
    for chunk in tl.static_range(len(weights)):
        total = dot(windows[chunk], weights[chunk], total, False)
    return total


@triton.jit
def _first_three_quarters(total: tl.tensor) -> tl.tuple:
    """Of its columns. Each stays in the registers that hold it."""
    even, odd = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, 2, total.shape[1] // 4)), (0, 3, 1, 2)))
    first, third = tl.split(even)
    second, _ = tl.split(odd)
    return first, second, third


@triton.jit
def slide(unfinished: tl.tuple, windows: tl.tuple, weights: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """Add one step's windows to all the output lines that they feed. Gives the line that is now whole, and the rest.

    The newest line comes first, among those unfinished and among the weights. Weights for one line only are *stacked*:
    they hold those for three side by side.
    """
    if len(weights) == 1:
        top, middle, bottom = _first_three_quarters(_product(windows, weights[0]))
        return unfinished[1] + bottom, (top, unfinished[0] + middle)
    else:
        lines: tl.tuple = ()
        for line in tl.static_range(len(unfinished), 0, -1):
            lines = (unfinished[line - 1] + _product(windows, weights[line]),) + lines
        return lines[-1], (_product(windows, weights[0]),) + lines[:-1]


@triton.jit
def add_line_moments(means: tl.tensor, m2s: tl.tensor, y: tl.tensor, earlier: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Welford's rule down each column, for a line of y as it is stored."""
    gap, share = y.to(tl.float32) - means, 1.0 / (earlier + 1)
    return means + gap * share, m2s + gap * (1.0 - share) * gap


@triton.jit
def store_strip_moments(means: tl.tensor, m2s: tl.tensor, strip: tl.tuple) -> None:
    moments_ptr, part, first, count, channels, places, lines = strip
    columns, lines = tl.minimum(places, means.shape[0]).to(tl.float32), lines.to(tl.float32)
    mean = tl.sum(means, 0, keep_dims=True) / columns
    gap = tl.where(tl.arange(0, means.shape[0])[:, None] < places, means - mean, 0.0)
    m2 = tl.sum(m2s + lines * gap * gap, 0, keep_dims=True)
    lane = tl.arange(0, means.shape[1])[None, :]
    store_moments(
        moments_ptr, part, tl.where(lane < count, first + lane, channels), channels, columns * lines, mean, m2
    )
