"""Kernels that walk channels-last maps as rows of pixels: where such a map lies, and a launch of one tile a program."""

import math
from typing import Any, NamedTuple

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block
from convweld.runtime.device import Device
from convweld.runtime.memory import Form

_MOST_ROWS = 2**31 - 2**22


class Place(NamedTuple):
    """A map's channels within the pixels of a buffer."""

    pitch: int  # elements from one pixel to the next
    first: int = 0  # the channel at which the map starts


def place_of(form: Form, first: int = 0) -> Place:
    return Place(form.strides[-1], first)


def rows_of(shape: Any) -> int:
    return shape[0] * math.prod(shape[2:])


def refusals(*shapes: Any) -> list[str]:
    if any(size == 0 for shape in shapes for size in shape):
        return ["the batch is empty"]
    return ["too many pixels for 32-bit indices"] if any(rows_of(shape) > _MOST_ROWS for shape in shapes) else []


class Tiling(NamedTuple):
    row_tiles: int
    channel_tiles: int
    arguments: dict[str, Any]

    @property
    def grid(self) -> tuple[int]:
        return (self.row_tiles * self.channel_tiles,)


def tiling(device: Device, shape: Any, elements: int, *places: Place | None) -> Tiling:
    """Tiles of about `elements`, on 128 threads. Loads are as wide as all the places allow."""
    rows, channels = rows_of(shape), shape[1]
    align = alignment(channels, *(count for place in places if place for count in place))
    block_channels = fitting_block(channels, 16, 128 if align > 2 else 32)
    block_rows = (elements if align > 2 else elements // 2) // block_channels  # narrow loads each take an address
    arguments = {
        "rows": rows,
        "channels": channels,
        "ALIGN": align,
        "BLOCK_ROWS": block_rows,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": device.warps(128),
    }
    return Tiling(ceil_div(rows, block_rows), ceil_div(channels, block_channels), arguments)
