"""The loss that benchmarks train on, for a classifier, a segmenter, a detector or a generative model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.runtime.torch_compat import tree_leaves


def predictions(outputs: Any) -> list[Tensor]:
    """What a loss would read. A YOLO also returns the maps under its head, and in eval mode its decoded boxes first."""
    if isinstance(outputs, tuple) and isinstance(outputs[-1], dict):
        return predictions(outputs[-1])
    if isinstance(outputs, dict):
        return [found for key, value in outputs.items() if key != "feats" for found in predictions(value)]
    return tree_leaves(outputs)


def loss(predicted: list[Tensor], labels: Tensor | None) -> Tensor:
    """Cross-entropy, by sample, pixel or voxel; or without labels, the sum of each prediction's mean square.

    A detector's own loss assigns boxes by rank, so rounding changes it in jumps and no two sides could be compared.
    """
    if labels is None:
        return torch.stack([_widened(found).square().mean() for found in predicted]).sum()
    (logits,) = predicted
    return F.cross_entropy(logits if logits.dim() == 2 else _widened(logits), labels)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
