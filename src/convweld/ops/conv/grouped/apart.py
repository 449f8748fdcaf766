"""The slow way through a bundle, which keeps its groups apart.

Zero times an infinity is NaN, so the zeros between a bundle's groups would carry one group's infinity or NaN to all
the others. A program that has made such a result does its work again with these functions, without tensor cores.
"""

import triton
import triton.language as tl


@triton.jit
def witness(seen: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add a tile of results to `seen`. A bad input spoils every lane of a pixel, so the first few stand for all."""
    return seen + tl.where(tl.arange(0, total.shape[1])[None, :] < 8, total, 0.0)


@triton.jit
def is_spoiled(seen: tl.tensor) -> tl.tensor:
    return tl.sum(seen * 0.0) != 0.0


@triton.jit
def add_tap(
    total: tl.tensor,
    pixel_ptr: tl.tensor,
    inside: tl.tensor,
    w_ptr: tl.tensor,
    tap: tl.tensor,
    count: tl.tensor,
    FORWARD: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Add one tap's products, each lane from its own group alone. Both pointers are to the bundle's first channel."""
    lane = tl.arange(0, total.shape[1])[None, :]
    for member in range(GROUP):
        other = lane // GROUP * GROUP + member
        filter, in_group = (lane, member) if FORWARD else (other, lane % GROUP)
        weight = tl.load(w_ptr + ((filter * 9 + tap) * GROUP + in_group), mask=lane < count, other=0.0)
        value = tl.load(pixel_ptr + other, mask=inside & (lane < count), other=0.0)
        total += value.to(tl.float32) * weight.to(tl.float32)
    return total
