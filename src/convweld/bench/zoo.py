"""Classification models by name, with random weights: torchvision's as `NAME`, timm's as `timm/NAME`."""

import difflib

import torch
from torch import nn

from convweld.bench.errors import SetupError, require

_TIMM = "timm/"


def check_name(name: str) -> None:
    if name.startswith(_TIMM):
        known = [_TIMM + found for found in require("timm").list_models()]
    else:
        models = require("torchvision").models
        known = models.list_models(module=models)
    if _untagged(name) not in known:
        close = difflib.get_close_matches(name, known, n=3)
        hint = f"did you mean {', '.join(close)}?" if close else "expected a torchvision classifier or timm/NAME"
        raise SetupError(f"unknown model {name!r}: {hint}")


def create(name: str, classes: int = 1000, seed: int = 0) -> nn.Module:
    """The model on the CPU, in training mode. The seed decides the weights, and nothing is downloaded."""
    check_name(name)
    torch.manual_seed(seed)
    if name.startswith(_TIMM):
        return require("timm").create_model(_untagged(name).removeprefix(_TIMM), num_classes=classes).train()
    # These two have extra heads, and return a tuple while they train.
    options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    return require("torchvision").models.get_model(name, num_classes=classes, **options).train()


def _untagged(name: str) -> str:
    """A timm tag, as in resnet50.a1_in1k, names pretrained weights, which are not loaded."""
    return name.partition(".")[0] if name.startswith(_TIMM) else name
