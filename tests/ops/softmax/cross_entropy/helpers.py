"""Run our cross-entropy beside stock PyTorch and the float64 oracle."""

import torch
import torch.nn.functional as F

import convweld as cw
from tests.support.checks import DEVICE, assert_conforms, ran

BACKENDS = ["triton", "reference"]


def sample(*shape, dtype=torch.float32):
    """The same values on every device. exp overflows float32, or float16, unless the peak is taken out."""
    return (torch.randn(shape) * 2 + (95 if dtype.itemsize > 2 else 12)).to(DEVICE, dtype)


def classes_last(logits):
    return logits.movedim(1, -1).contiguous().movedim(-1, 1)


def labels_for(logits, ignore_index=None):
    """With an `ignore_index`, every third row has it."""
    labels = torch.randint(logits.shape[1], logits.shape[:1] + logits.shape[2:]).to(DEVICE)
    if ignore_index is not None:
        labels.view(-1)[1::3] = ignore_index
    return labels


def probabilities_for(logits):
    """They do not add up to one, which PyTorch allows."""
    return (sample(*logits.shape).softmax(1) * 0.9).to(logits.dtype)


def weights_for(logits):
    return (torch.rand(logits.shape[1]) + 0.25).to(logits)


def both_ways(function, logits, target, weight=None, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, target, weight, **options)
    grad = (torch.arange(loss.numel(), device=DEVICE) % 5 + 3).view(loss.shape).to(loss.dtype) / 4
    return loss.detach(), *torch.autograd.grad(loss, logits, grad)


def widened(tensor):
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def check(logits, target, weight=None, *, backend="triton", **options):
    """Returns the names of the kernels that ran forward and backward."""
    given = logits, target, weight
    kept = logits.clone(), target.clone()
    with cw.backend(backend), cw.record() as calls:
        ours = both_ways(cw.cross_entropy, *given, **options)
    stock = both_ways(F.cross_entropy, *given, **options)
    exact = both_ways(F.cross_entropy, *map(widened, given), **options)
    for name, *found in zip(("loss", "gradient"), ours, stock, exact, strict=True):
        assert_conforms(*found, name)
    assert ours[0].is_contiguous() and torch.equal(logits, kept[0]) and torch.equal(target, kept[1])
    (forward,), (backward,) = (ran(calls, "cross_entropy", direction) for direction in ("forward", "backward"))
    assert forward[0] == backward[0] == backend
    return forward[1], backward[1]
