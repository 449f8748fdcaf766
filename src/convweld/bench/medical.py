"""Segmenters of volumes from nnU-Net and MONAI, with random weights."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from torch import nn

from convweld.bench.errors import require

CLASSES = 14
MONAI_NAMES = ("segresnet", "unet", "basicunet")


def nnunet(classes: int, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), residual: bool = False) -> nn.Module:
    """By default, what nnU-Net plans for patches of 128³, without deep supervision."""
    library = require("dynamic_network_architectures.architectures.unet", "dynamic-network-architectures", "nnunet")
    architecture = library.ResidualEncoderUNet if residual else library.PlainConvUNet
    return architecture(
        input_channels=1,
        n_stages=len(widths),
        features_per_stage=widths,
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=[1] + [2] * (len(widths) - 1),
        **{"n_blocks_per_stage" if residual else "n_conv_per_stage": 2},
        num_classes=classes,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def monai(architecture: str, classes: int, **settings: Any) -> nn.Module:
    """One of MONAI's networks, for volumes of one channel."""
    build = getattr(require("monai.networks.nets", "monai", "bench"), architecture)
    with contextlib.redirect_stdout(io.StringIO()):  # BasicUNet prints its widths, where our results go
        return build(spatial_dims=3, in_channels=1, out_channels=classes, **settings)


def monai_segmenter(name: str, classes: int) -> nn.Module:
    if name == "segresnet":
        return monai("SegResNet", classes, init_filters=32)
    if name == "unet":
        return monai("UNet", classes, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    return monai("BasicUNet", classes)
