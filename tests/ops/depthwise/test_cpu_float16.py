"""float16 on a CPU never reaches PyTorch's float16 depthwise convolution, which can hang."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import convweld as cw
from tests.support.checks import assert_conforms

MODELS = {
    "alone": lambda: nn.Conv2d(4, 4, (3, 15), padding=(1, 7), groups=4),
    "in one dimension": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 4, 15, groups=4)),
    "before a norm": lambda: nn.Sequential(nn.Conv2d(4, 4, (3, 15), groups=4, bias=False), nn.BatchNorm2d(4)),
}


def step(model, x, autocast, twice):
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        out = model(x)
    gradient = torch.linspace(-1, 1, out.numel()).view(out.shape).half().to(out.dtype)
    return out, *torch.autograd.grad(out, [x, *model.parameters()], gradient, create_graph=twice)


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_in_float32(name, autocast, twice):
    dtype = torch.float32 if autocast else torch.float16
    stock, x = MODELS[name]().half().to(dtype), torch.randn(2, 4, 6, 20).half().to(dtype)
    fused = cw.fuse(copy.deepcopy(stock))
    step(fused, x, autocast, twice)  # the trace, on tensors that hold no data
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen:
        found = step(fused, x, autocast, twice)
    names = ("aten::convolution", "aten::convolution_backward")
    events = seen.profiler.kineto_results.events()
    assert {event.dtypes()[0] for event in events if event.name() in names} == {"float"}
    usual = step(stock, x, autocast, twice)
    for results in zip(found, usual, step(stock.double(), x.double(), False, twice), strict=True):
        assert_conforms(*results, dtype=torch.float16)
