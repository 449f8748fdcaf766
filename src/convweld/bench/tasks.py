"""Detection and segmentation models with ResNet-50 backbones, and made-up batches for them."""

from typing import Any

import torch
from torch import Tensor, nn

from convweld.bench.conditioning import steadied
from convweld.bench.errors import require

CLASSES = 21


def frozen_backbone(layers: str = "resnet50") -> nn.Module:
    """A feature pyramid as detectors train it: every norm frozen, and the stem and first stage too."""
    torch.manual_seed(0)
    vision = require("torchvision")
    backbone = vision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name=layers, weights=None, norm_layer=vision.ops.FrozenBatchNorm2d, trainable_layers=3
    )
    for name, module in backbone.named_modules():
        if name.endswith("bn3"):  # with made-up statistics, undamped blocks would double the variance one by one
            module.weight.fill_(0.2)
    return backbone


def faster_rcnn(short_side: int = 800, **options: int) -> nn.Module:
    detector = require("torchvision").models.detection.FasterRCNN
    return detector(frozen_backbone(), CLASSES, min_size=short_side, max_size=short_side * 5 // 3, **options)


def deeplab() -> nn.Module:
    torch.manual_seed(0)
    segmentation = require("torchvision").models.segmentation
    return steadied(segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=CLASSES, aux_loss=True))


def boxes(images: Tensor) -> list[dict[str, Any]]:
    """Three nested boxes in each image."""
    height, width = images.shape[2:]
    corners = images.new_tensor([[0.1, 0.1, 0.9, 0.9], [0.2, 0.3, 0.6, 0.8], [0.4, 0.4, 0.55, 0.6]])
    corners = corners * images.new_tensor([width, height, width, height])
    return [{"boxes": corners, "labels": torch.arange(1, 4, device=images.device)} for _ in images]
