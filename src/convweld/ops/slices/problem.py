"""Descriptions of work on channel slices."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.ops.common.rows import Place
from convweld.runtime.device import Device
from convweld.runtime.memory import Form


class Channels(NamedTuple):
    """The channels from `first` up to `end` of a map that has `of`."""

    first: int
    end: int
    of: int


@dataclass(frozen=True)
class SliceProblem:
    """out = x + z, over `shape`. Each lies at its place in a buffer, and an absent operand counts as zero."""

    device: Device
    dtype: torch.dtype  # of out
    shape: tuple[int, ...]
    out: Place
    x: Place | None
    z: Place | None = None

    @property
    def layout(self) -> str:
        return "channels_last"


@dataclass(frozen=True)
class ViewProblem:
    """A tensor that shares the memory of a wider map, from its channel `first` on."""

    device: Device
    view: Form
    first: int

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @property
    def layout(self) -> str:
        return "channels_last"
