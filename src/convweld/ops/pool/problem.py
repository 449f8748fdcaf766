"""A pool's window."""

from typing import Any, NamedTuple


class MaxPool(NamedTuple):
    """One entry an axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def output(self, shape: tuple[Any, ...]) -> Any:
        windows = zip(shape[2:], *self, strict=True)
        return *shape[:2], *((side + 2 * padding - size) // stride + 1 for side, size, stride, padding in windows)

    @property
    def is_small(self) -> bool:
        """Our kernels unroll the taps, and gather a gradient from a few windows."""
        return all(0 <= 2 * pad <= size <= 3 and 1 < stride <= 3 for size, stride, pad in zip(*self, strict=True))
