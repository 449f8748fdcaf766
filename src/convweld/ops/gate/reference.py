"""A gate in plain PyTorch, differentiated by autograd: the specification."""

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.batch_norm.reference import activate
from convweld.ops.gate.problem import Gate


def gated(x: Tensor, gate: Gate) -> Tensor:
    hidden = activate(F.conv2d(x.mean((2, 3), keepdim=True), gate.reduce_weight, gate.reduce_bias), gate.act)
    return x * activate(F.conv2d(hidden, gate.expand_weight, gate.expand_bias), gate.squash)
