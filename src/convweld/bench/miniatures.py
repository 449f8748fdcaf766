"""For the coverage sweep: small instances of generative, medical, video and audio networks, and of ConvNeXt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from convweld.bench import diffusion, medical, zoo
from convweld.bench.conditioning import steadied
from convweld.bench.errors import require
from convweld.bench.subject import Subject

_CLASSES = 4
_WIDTHS = (32, 64)  # diffusers' norms have 32 groups
_TEXT_WIDTH = 16
_IMAGE = (3, 16, 16)
_VOLUME = (1, 16, 16, 16)
_LARGE_VOLUME = (1, 32, 32, 32)  # for networks that halve it four times or more
_CLIP = (3, 8, 32, 32)


def _subject(name: str, create: Callable[[], nn.Module], sample: tuple[int, ...], **fields: Any) -> Subject:
    @torch.no_grad()
    def build() -> nn.Module:
        torch.manual_seed(0)
        model = steadied(create().train())
        # `steadied` leaves these at a scale of 1 and a shift of 0, where leaving either out would go unseen.
        for norm in model.modules():
            for parameter in norm.parameters() if isinstance(norm, nn.BatchNorm1d | nn.LayerNorm) else ():
                parameter.uniform_(0.5, 1.5)
        return model

    return Subject(name, build, sample=sample, **fields)


def _conditional_unet() -> nn.Module:
    denoiser = diffusion.library().UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=_WIDTHS,
        layers_per_block=1,
        cross_attention_dim=_TEXT_WIDTH,
    )
    return diffusion.AtFixedTimes(denoiser)


def _with_text(model: nn.Module, latents: Tensor) -> Tensor:
    text = torch.randn(len(latents), 5, _TEXT_WIDTH, dtype=latents.dtype, generator=torch.Generator().manual_seed(0))
    return model(latents, encoder_hidden_states=text)


def _audio_unet() -> nn.Module:
    """Dance Diffusion's blocks. The time step joins the input as 64 more channels."""
    return diffusion.AtFixedTimes(diffusion.library().UNet1DModel(extra_in_channels=64))


def _monai(architecture: str, sample: tuple[int, ...] = _VOLUME, **settings: Any) -> Subject:
    create = partial(medical.monai, architecture, _CLASSES, **settings)
    return _subject(f"monai/{architecture.lower()}-small", create, sample)


def _s3d() -> nn.Module:
    model = zoo.create("s3d", _CLASSES)
    model.avgpool = nn.AdaptiveAvgPool3d(1)  # its own window needs 16 frames of 224²
    return model


def _convnext() -> nn.Module:
    library = require("transformers", extra="bench")
    # At the usual layer scale of 1e-6, an error in a block would be within the tolerance.
    config = library.ConvNextConfig(hidden_sizes=[16, 32, 48, 64], depths=[1, 1, 2, 1], layer_scale_init_value=0.5)
    return library.ConvNextForImageClassification(config)


def _wav2vec2_features() -> nn.Module:
    library = require("transformers.models.wav2vec2.modeling_wav2vec2", "transformers", "bench")
    return library.Wav2Vec2FeatureEncoder(library.Wav2Vec2Config(conv_dim=[32] * 7))


def _m5() -> nn.Module:
    """The M5 classifier of raw waveforms, at a quarter of its width."""
    layers: list[nn.Module] = []
    for conv in nn.Conv1d(1, 32, 80, stride=4), nn.Conv1d(32, 32, 3), nn.Conv1d(32, 64, 3), nn.Conv1d(64, 128, 3):
        layers += [conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, _CLASSES))


_unet = partial(diffusion.unet, _WIDTHS, layers_per_block=1)
_nnunet = partial(medical.nnunet, _CLASSES, (8, 16, 32))
SUBJECTS = (
    _subject("diffusers/vae-small", partial(diffusion.autoencoder, _WIDTHS, layers=1), _IMAGE),
    _subject("diffusers/unet-2d-small", _unet, _IMAGE),
    _subject("diffusers/unet-2d-scale-shift-small", partial(_unet, resnet_time_scale_shift="scale_shift"), _IMAGE),
    _subject("diffusers/unet-2d-condition-small", _conditional_unet, (4, 16, 16), outputs=_with_text),
    _subject("diffusers/unet-1d-small", _audio_unet, (2, 64)),
    _monai("UNet", channels=(8, 16, 32), strides=(2, 2), num_res_units=2),
    _monai("BasicUNet", _LARGE_VOLUME, features=(4, 8, 8, 16, 16, 4)),
    _monai("SegResNet"),
    _monai("DynUNet", kernel_size=(3, 3, 3), strides=(1, 2, 2), upsample_kernel_size=(2, 2), filters=(8, 16, 32)),
    _monai("VNet"),
    _monai("MedNeXt", init_filters=8, kernel_size=3, blocks_down=(1, 1), blocks_bottleneck=1, blocks_up=(1, 1)),
    _monai("DenseNet121", _LARGE_VOLUME, init_features=16, growth_rate=8),
    _subject("nnunet/plain-3d-small", _nnunet, _VOLUME),
    _subject("nnunet/residual-3d-small", partial(_nnunet, residual=True), _VOLUME),
    *(_subject(name, partial(zoo.create, name, _CLASSES), _CLIP) for name in ("r3d_18", "mc3_18", "r2plus1d_18")),
    _subject("s3d", _s3d, (3, 16, 32, 32)),
    _subject("transformers/convnext", _convnext, (3, 64, 64)),
    _subject("transformers/wav2vec2-features", _wav2vec2_features, (2000,)),
    _subject("audio/m5", _m5, (1, 4000)),
)
