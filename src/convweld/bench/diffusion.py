"""Autoencoders and denoisers from diffusers, with random weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convweld.bench.errors import require


def library() -> Any:
    return require("diffusers", extra="bench")


class AtFixedTimes(nn.Module):
    """A denoiser as a function of its samples alone. Their time steps differ, and are the same in every call."""

    def __init__(self, denoiser: nn.Module) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, samples: Tensor, **conditions: Tensor) -> Tensor:
        times = (torch.arange(samples.shape[0], device=samples.device) * 379 + 100) % 1000
        return self.denoiser(samples, times, **conditions).sample


def autoencoder(widths: Sequence[int] = (128, 256, 512, 512), layers: int = 2) -> nn.Module:
    """By default, Stable Diffusion's. Its forward decodes the posterior's mode, and so draws nothing."""
    return library().AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        layers_per_block=layers,
    )


def decoder() -> nn.Module:
    return autoencoder().get_submodule("decoder")


def unet(widths: Sequence[int] = (128, 128, 256, 256), **settings: Any) -> nn.Module:
    """As in DDPM, one level attends over all of its channels at once. Here that is the coarsest."""
    plain = len(widths) - 1
    return AtFixedTimes(
        library().UNet2DModel(
            down_block_types=["DownBlock2D"] * plain + ["AttnDownBlock2D"],
            up_block_types=["AttnUpBlock2D"] + ["UpBlock2D"] * plain,
            block_out_channels=widths,
            attention_head_dim=widths[-1],
            **settings,
        )
    )
