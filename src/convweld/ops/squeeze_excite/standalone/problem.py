"""The description of a map that is averaged over its pixels."""

from dataclasses import dataclass

import torch

from convweld.ops.common.tensors import Shape
from convweld.runtime.device import Device


@dataclass(frozen=True)
class ExciteProblem:
    device: Device
    dtype: torch.dtype
    shape: Shape
    layout: str
    pitch: int = 0  # of the scaled map, if that is a channel slice of a wider one
