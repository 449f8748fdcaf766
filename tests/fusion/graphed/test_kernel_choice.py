"""With `cuda_graphs=True`, kernels are chosen without regard to the host's time."""

import copy

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.graph.region import Region
from tests.fusion.graphed.support import Net, batch, trained
from tests.support.checks import DEVICE, assert_conforms
from tests.support.training import noise, randomized


@pytest.mark.parametrize("graphs", [False, True])
def test_warming_up_and_running_again_take_the_plan_of_a_replay(graphs, counts, monkeypatch):
    def body(model, step):
        model(batch(step)).sum().backward(retain_graph=step == 3)

    seen, prepared = [], Region.prepared

    def spy(region, inputs):
        seen.append(region.modes(DEVICE).replayed)
        return prepared(region, inputs)

    monkeypatch.setattr(Region, "prepared", spy)
    trained(cw.fuse(randomized(Net()), cuda_graphs=graphs), body, 4)
    assert set(seen) == {graphs} and len(seen) >= 4 and counts["backward"] == graphs


@pytest.mark.gpu
def test_a_wide_window_goes_to_the_vendor_and_its_replay_is_right(counts):
    wide = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1, bias=False), nn.BatchNorm2d(256), nn.SiLU())
    stock, x = randomized(wide), noise((32, 256, 14, 14), seed=0)
    model, gradient = cw.fuse(copy.deepcopy(stock), cuda_graphs=True), noise(x.shape, seed=1)

    def step(each, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            out = each(x.requires_grad_())
        return out, *torch.autograd.grad(out, (x, each[0].weight), gradient.to(out.dtype))

    with cw.record() as calls:
        found = [step(model, x) for _ in range(4)][-1]
    assert counts["backward"] == 2 and {call.backend for call in calls if call.op == "conv"} == {"vendor"}
    expected, exact = step(stock, x), step(copy.deepcopy(stock).double(), x.detach().double())
    for name, *results in zip(("out", "dx", "dw"), found, expected, exact, strict=True):
        assert_conforms(*results, name, torch.bfloat16)
