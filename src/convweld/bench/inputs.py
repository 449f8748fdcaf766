"""What a model takes as its input, and the channels-last layout of each rank."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from convweld.bench.errors import SetupError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Input(NamedTuple):
    """How a batch and a size become a shape."""

    channels: int = 3
    sized_axes: int = 2
    frames: int | None = None  # a video's, ahead of the sized axes
    enlargement: int = 1  # a decoder's size is its output's side, which is this many times its input's

    def shape(self, batch: int, size: int) -> tuple[int, ...]:
        if size % self.enlargement:
            raise SetupError(f"a decoder's size is its output's side, a multiple of {self.enlargement}; got {size}")
        frames = [self.frames] if self.frames else []
        return (batch, self.channels, *frames, *[size // self.enlargement] * self.sized_axes)


IMAGES = Input()
CLIPS = Input(frames=16)
VOLUMES = Input(channels=1, sized_axes=3)
LATENTS = Input(channels=4, enlargement=8)


def channels_last(tensor: Tensor) -> Tensor:
    """A tensor whose rank has no such layout is returned as it is."""
    return tensor.to(memory_format=_CHANNELS_LAST.get(tensor.dim(), torch.preserve_format))


def with_channels_last_weights(model: nn.Module) -> nn.Module:
    """In place. `model.to` takes one format, and raises on weights of the other rank."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = channels_last(tensor.data)
    return model
