"""Classifiers, segmenters and detectors by name, built by their own packages, with random weights."""

import difflib
import itertools
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import nn

from convweld.bench import yolo
from convweld.bench.errors import SetupError, require, summary


class Task(StrEnum):
    classification = "classification"
    segmentation = "segmentation"
    detection = "detection"


USUAL_CLASSES = {Task.classification: 1000, Task.segmentation: 21, Task.detection: 80}


class _Source(NamedTuple):
    prefix: str
    task: Task
    names: Callable[[], list[str]]
    build: Callable[[str, int], nn.Module]  # from a name without the prefix, and a number of classes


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


_SOURCES = (
    _Source("", Task.classification, lambda: _vision().list_models(_vision()), _vision_classifier),
    _Source("", Task.segmentation, lambda: _vision().list_models(_vision().segmentation), _vision_segmenter),
    _Source("timm/", Task.classification, lambda: require("timm").list_models(), _timm_classifier),
    _Source("smp/", Task.segmentation, _smp_names, _smp_segmenter),
    _Source("ultralytics/", Task.detection, yolo.names, yolo.create),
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
    expected = "expected a torchvision classifier or segmenter, timm/NAME, smp/DECODER-ENCODER or ultralytics/NAME"
    raise SetupError(f"unknown model {name!r}: " + (f"did you mean {', '.join(close)}?" if close else expected))


def task_of(name: str) -> Task:
    """Raises for a name that is not known."""
    return _find(name)[0].task


def create(name: str, classes: int | None = None, seed: int = 0) -> nn.Module:
    """The model on the CPU, in training mode. The seed decides the weights, and nothing is downloaded."""
    source, short = _find(name)
    torch.manual_seed(seed)
    return source.build(short, classes or USUAL_CLASSES[source.task]).train()
