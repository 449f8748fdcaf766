"""Layer norm over channels in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.common.tensors import widened
from convweld.ops.layer_norm.problem import LayerNorm


def layer_norm(
    settings: LayerNorm, x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    if settings.widens:
        x, weight, bias = widened(x, weight, bias)
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2], weight, bias, eps).movedim(-1, 1)
