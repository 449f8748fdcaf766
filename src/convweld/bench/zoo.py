"""Models by name, built by their own packages, with random weights."""

import difflib
import itertools
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import nn

from convweld.bench import diffusion, inputs, medical, yolo
from convweld.bench.errors import SetupError, require, summary
from convweld.bench.inputs import Input


class Task(StrEnum):
    classification = "classification"
    segmentation = "segmentation"
    detection = "detection"
    generation = "generation"


_VIDEO_CONVNETS = ("r3d_18", "mc3_18", "r2plus1d_18", "s3d")


class _Source(NamedTuple):
    prefix: str
    task: Task
    names: Callable[[], Sequence[str]]
    build: Callable[[str, int], nn.Module]  # from a name without the prefix, and a number of classes
    classes: int = 0
    takes: Input = inputs.IMAGES


def _vision() -> Any:
    return require("torchvision").models


def _smp() -> Any:
    return require("segmentation_models_pytorch", "segmentation-models-pytorch", extra="bench")


def _vision_classifier(name: str, classes: int) -> nn.Module:
    # These two have extra heads, and return a tuple while they train.
    options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    return _vision().get_model(name, num_classes=classes, **options)


def _vision_segmenter(name: str, classes: int) -> nn.Module:
    return _vision().get_model(name, num_classes=classes, weights_backbone=None)


def _timm_classifier(name: str, classes: int) -> nn.Module:
    return require("timm").create_model(name, num_classes=classes)


def _smp_names() -> list[str]:
    pairs = itertools.product(_smp().MODEL_ARCHITECTURES_MAPPING, _smp().encoders.get_encoder_names())
    return [f"{decoder}-{encoder}" for decoder, encoder in pairs]


def _smp_segmenter(name: str, classes: int) -> nn.Module:
    decoder, _, encoder = name.partition("-")
    try:
        return _smp().create_model(decoder, encoder, encoder_weights=None, classes=classes)
    except ValueError as error:  # not every decoder takes every encoder
        raise SetupError(f"cannot build smp/{name}: {summary(error)}") from error


def _generative(name: str, build: Callable[[], nn.Module], takes: Input = inputs.IMAGES) -> _Source:
    return _Source("diffusers/", Task.generation, lambda: [name], lambda *_: build(), takes=takes)


def _volumetric(prefix: str, names: Sequence[str], build: Callable[[str, int], nn.Module]) -> _Source:
    return _Source(prefix, Task.segmentation, lambda: names, build, medical.CLASSES, inputs.VOLUMES)


_SOURCES = (
    _Source("", Task.classification, lambda: _vision().list_models(_vision()), _vision_classifier, 1000),
    _Source("", Task.segmentation, lambda: _vision().list_models(_vision().segmentation), _vision_segmenter, 21),
    _Source("", Task.classification, lambda: _VIDEO_CONVNETS, _vision_classifier, 400, inputs.CLIPS),
    _Source("timm/", Task.classification, lambda: require("timm").list_models(), _timm_classifier, 1000),
    _Source("smp/", Task.segmentation, _smp_names, _smp_segmenter, 21),
    _Source("ultralytics/", Task.detection, yolo.names, yolo.create, 80),
    _generative("sd-vae", diffusion.autoencoder),
    _generative("sd-vae-decoder", diffusion.decoder, inputs.LATENTS),
    _generative("unet-2d", diffusion.unet),
    _volumetric("nnunet/", ["plain-3d"], lambda name, classes: medical.nnunet(classes)),
    _volumetric("monai/", medical.MONAI_NAMES, medical.monai_segmenter),
)


def _find(name: str) -> tuple[_Source, str]:
    """The name's source, and what that source calls it."""
    package, slash, short = name.rpartition("/")
    if package == "timm":
        short = short.partition(".")[0]  # a tag, as in resnet50.a1_in1k, names pretrained weights, which are not loaded
    known = {found: source for source in _SOURCES if source.prefix == package + slash for found in source.names()}
    if short in known:
        return known[short], short
    close = [package + slash + found for found in difflib.get_close_matches(short, known, n=3)]
    if len(known) <= 3:
        close = [package + slash + found for found in known]
    prefixes = ", ".join(dict.fromkeys(source.prefix for source in _SOURCES if source.prefix))
    expected = f"expected a torchvision classifier or segmenter, or a name that starts with one of {prefixes}"
    raise SetupError(f"unknown model {name!r}: " + (f"did you mean {', '.join(close)}?" if close else expected))


def task_of(name: str) -> Task:
    """Raises for a name that is not known."""
    return _find(name)[0].task


def input_of(name: str) -> Input:
    return _find(name)[0].takes


def classes_of(name: str) -> int:
    """How many the model has unless `create` is given a number."""
    return _find(name)[0].classes


def require_labelled_images(name: str) -> None:
    """For commands that train on a data set."""
    if input_of(name) != inputs.IMAGES or task_of(name) is Task.generation:
        raise SetupError(f"this command trains on labelled 2-D images, and {name} does not learn from those")


def create(name: str, classes: int | None = None, seed: int = 0) -> nn.Module:
    """The model on the CPU, in training mode. The seed decides the weights, and nothing is downloaded."""
    source, short = _find(name)
    torch.manual_seed(seed)
    return source.build(short, classes or source.classes).train()
