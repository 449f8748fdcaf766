"""Fusing never leads a narrow strided 1×1 convolution to oneDNN's channels-last kernel, which spoils the heap."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import convweld as cw


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, weight=self.weight, stride=self.stride)


LAYERS = {
    "before a norm": lambda: nn.Sequential(nn.Conv2d(3, 8, 1, 2, bias=False), nn.BatchNorm2d(8)),
    "alone": lambda: nn.Conv2d(3, 8, 1, (1, 2)),
    "called as a function": lambda: Functional(3, 8, 1, 2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(3, 5, 1, 2),
}


def step(model, x):
    x = x.detach().requires_grad_()
    out = model(x)
    return out, *torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])


def strided_layouts(model, x):
    """For each strided convolution in backward, whether its input is channels-last."""
    layouts = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.aten.convolution_backward.default and max(arguments[4]) > 1:
                layouts.append(arguments[1].stride(1) == 1)
            return function(*arguments, **keywords or {})

    loss = model(x).sum()
    with Watching():
        loss.backward()
    return layouts


@pytest.mark.parametrize("backend", [None, "vendor"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_stays_away_from_that_kernel(name, backend):
    stock = nn.Sequential(nn.Conv2d(4, 3, 3, bias=False), nn.BatchNorm2d(3), nn.SiLU(), LAYERS[name]())
    fused, x = cw.fuse(copy.deepcopy(stock)), torch.randn(2, 4, 9, 8)
    with cw.backend(backend):
        found = step(fused, x)
        assert True not in strided_layouts(fused, x)
    assert strided_layouts(stock, x) == [False]
    expected = step(stock, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [each.stride() for each in found[:2]] == [each.stride() for each in expected[:2]]
