"""Changes to a random model's values that let two right implementations agree on it."""

import torch
from torch import Tensor, nn

_NEVER = 1e-9
BatchNorm = nn.BatchNorm2d | nn.BatchNorm3d
SampleNorm = nn.GroupNorm | nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d


@torch.no_grad()
def calibrate(model: nn.Module, images: Tensor) -> None:
    """Give the norms these images' statistics, as a trained model's fit its data."""
    place = next(model.parameters()).device
    torch.optim.swa_utils.update_bn([images], model.to(images.device))
    model.to(place)


def steadied(model: nn.Module) -> nn.Module:
    """The model, with values changed so that two right implementations agree. Its operators stay the same."""
    _calm(model)
    # Each side draws its own random numbers. At this rate the masks are still made and applied, but drop nothing.
    for module in model.modules():
        is_dropout = any(word in type(module).__name__ for word in ("Dropout", "StochasticDepth"))
        for rate in ("p",) if is_dropout else ("drop_prob", "drop_rate"):
            if getattr(module, rate, 0):
                setattr(module, rate, _NEVER)
    return model


@torch.no_grad()
def _calm(model: nn.Module) -> None:
    """With the usual initial weights, a deep network amplifies rounding until its 16-bit gradients are mostly noise.

    A positive shift in each norm keeps most units away from their activation's bend, and a small last norm in each
    block damps the residual branches.
    """
    stacks = [module for module in model.modules() if isinstance(module, nn.Sequential)]
    last = {found[-1] for stack in stacks for block in stack if len(found := batch_norms(block)) > 1}
    for norm in batch_norms(model):
        scale = 0.2 if norm in last else 1.0
        norm.weight.uniform_(0.4 * scale, 0.6 * scale)
        norm.bias.uniform_(0.75 * scale, 1.25 * scale)
        if norm.running_var is not None:
            norm.running_var.zero_()  # or the initial 1 would drown an error in the first update
    for other in sample_norms(model):
        other.weight.uniform_(0.4, 0.6)
        # Attention reads group norms too, and the gradient of its queries drowns in a large shift.
        shift = 0.5 if isinstance(other, nn.GroupNorm) else 1.0
        other.bias.uniform_(0.75 * shift, 1.25 * shift)
    for module in model.modules():
        if isinstance(module, nn.PReLU):  # it may follow a norm with no shift, so its bend is made slight instead
            module.weight.fill_(0.9)


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    """Those with parameters."""
    return [found for found in module.modules() if isinstance(found, BatchNorm) and found.affine]


def sample_norms(module: nn.Module) -> list[SampleNorm]:
    """The group and instance norms with parameters."""
    return [found for found in module.modules() if isinstance(found, SampleNorm) and found.affine]
