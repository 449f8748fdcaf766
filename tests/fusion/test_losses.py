"""A cross-entropy inside a fused forward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convweld as cw
from tests.support.checks import DEVICE, backends
from tests.support.training import noise, randomized


class Segmenter(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(8, 5, 1, bias=False), nn.BatchNorm2d(5))
        self.criterion, self.finish = nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1), finish

    def forward(self, x, labels):
        return self.finish(self, self.head(x), labels)


def inputs():
    return noise((2, 8, 4, 3), 0).float().contiguous(), torch.arange(24, device=DEVICE).view(2, 4, 3) % 5


def step(model, afterwards=lambda outputs: None):
    x, labels = inputs()
    outputs = model(x.requires_grad_(), labels)
    afterwards(outputs)
    return *outputs, *torch.autograd.grad(outputs[0].sum(), [x, *model.parameters()])


def calls_of(finish, afterwards=lambda outputs: None, backend="triton"):
    """Those of a fused step, which must equal stock's."""
    stock = randomized(Segmenter(finish))
    with cw.backend(backend), cw.record() as calls:
        found = step(cw.fuse(copy.deepcopy(stock)), afterwards)
    expected = step(stock, afterwards)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert found[0].stride() == expected[0].stride()
    return calls


def changed_afterwards(self, logits, labels):
    soft = logits.detach().flip(0).softmax(1)
    loss = F.cross_entropy(logits, soft, label_smoothing=0.1)
    return loss, logits.neg_(), soft.zero_()


TAKEN = {
    "function": lambda self, logits, labels: [F.cross_entropy(logits, labels, ignore_index=2, reduction="none")],
    "module": lambda self, logits, labels: [self.criterion(logits, labels)],
    "changed afterwards": changed_afterwards,
}
LEFT = {
    "float64": lambda self, logits, labels: [F.cross_entropy(logits.double(), labels)],
    "target with a gradient": lambda self, logits, labels: [F.cross_entropy(logits, logits.flip(0).softmax(1))],
    "old arguments": lambda self, logits, labels: [F.cross_entropy(logits, labels, size_average=False)],
}


@pytest.mark.parametrize("finish", TAKEN.values(), ids=TAKEN)
def test_it_runs_on_our_kernels(finish):
    calls = calls_of(finish)
    assert backends(calls, "cross_entropy", "forward") == backends(calls, "cross_entropy", "backward") == {"triton"}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("finish", LEFT.values(), ids=LEFT)
def test_what_the_kernels_do_not_take_runs_as_stock(finish):
    assert not backends(calls_of(finish), "cross_entropy")


def test_another_back_end_gets_pytorchs_own():
    assert not backends(calls_of(TAKEN["module"], backend="reference"), "cross_entropy")


def test_logits_that_are_returned_may_be_changed_before_backward():
    calls = calls_of(lambda self, logits, labels: [F.cross_entropy(logits, labels), logits], lambda out: out[1].neg_())
    assert backends(calls, "cross_entropy") == {"triton"}


@pytest.mark.parametrize("function", [F.cross_entropy, cw.cross_entropy])
def test_channels_last_logits_reach_it_without_a_copy(function):
    calls = calls_of(lambda self, logits, labels: [function(logits, labels)])
    assert next(call.kernel for call in calls if call.op == "cross_entropy") == "resident_rows"


def test_logits_that_are_given_get_stocks_contiguous_gradient():
    class Both(Segmenter):
        def forward(self, x, labels):
            return self.head(x.detach()).sum() + F.cross_entropy(x, labels)

    x, labels = inputs()
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    stock = randomized(Both(None))
    with cw.backend("triton"), cw.record() as calls:
        (found,) = torch.autograd.grad(cw.fuse(copy.deepcopy(stock))(x, labels), x)
    assert backends(calls, "cross_entropy") == {"triton"}
    torch.testing.assert_close(found, torch.autograd.grad(stock(x, labels), x)[0], check_stride=True)
