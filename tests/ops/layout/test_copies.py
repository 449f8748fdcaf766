import pytest
import torch
from torch import nn

import convweld as cw
from convweld.ops.layout import api
from convweld.runtime import plans
from convweld.runtime.memory import Form, map_form, table_form
from convweld.runtime.registry import Stage
from tests.support.checks import DEVICE, assert_repeats
from tests.support.training import assert_step_conforms, feature_map, noise, randomized


@pytest.fixture
def copies(monkeypatch):
    """Every copy that transposes takes the kernel. It gives the back ends that were planned for them."""
    monkeypatch.setattr(api, "LEAST_ELEMENTS", 1)
    plans.cache.clear()
    with cw.backend("triton"):
        yield lambda: [s.call.backend for s in plans.cache.plans() if isinstance(s, Stage) and s.call.op == "layout"]


@pytest.mark.parametrize("shape", [(2, 24, 5, 16), (3, 21, 9, 7), (1, 3, 40, 41), (2, 80, 70), (2, 16, 3, 4, 8)])
@pytest.mark.parametrize(("source", "target"), [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)])
def test_there_and_back_gives_the_bits_of_pytorchs_copy(copies, shape, source, target):
    x = noise(shape).to(source).requires_grad_()
    there = api.conform(x, map_form(shape, target))
    back = api.with_strides(there, x.stride())
    assert there.stride() == map_form(shape, target).strides and back.is_contiguous()
    assert torch.equal(there, x.to(target)) and torch.equal(back, there)
    back.backward(gradient := noise(shape).to(target))
    assert torch.equal(x.grad, gradient.to(source))
    assert copies() == ["triton", "triton"]


@pytest.mark.parametrize("first", [0, 1, 8])
def test_a_source_may_be_a_slice_at_any_address(copies, first):
    x = noise((2, 8, 64)).bfloat16()[:, :, first : first + 48].unflatten(2, (6, 8))
    assert torch.equal(api.conform(x, map_form(x.shape, x.dtype)), x)
    assert copies() == ["triton"]


def test_a_copy_that_takes_more_than_three_axes_or_transposes_nothing_stays_with_pytorch(copies):
    x = noise((2, 8, 6, 9))
    for view in x[..., :7], x.permute(0, 3, 1, 2)[:, :5], x[:1, :, :1, :1].expand(2, 8, 6, 9):
        assert torch.equal(api.conform(view, map_form(view.shape, view.dtype)), view)
    assert not copies()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)) for _ in range(2))

    def forward(self, x):
        maps = (self.layers[0](x), self.layers[1](x[:, :, ::2, ::3].contiguous(memory_format=torch.channels_last)))
        joined = torch.cat([each.view(len(x), 8, -1) for each in maps], -1)
        return joined.view(len(x), -1)


def test_a_detectors_head_joins_its_maps_on_the_kernel(copies, monkeypatch):
    joins, apply = [], api._Joined.apply
    monkeypatch.setattr(api._Joined, "apply", lambda *parts: joins.append(len(parts)) or apply(*parts))
    assert_step_conforms(randomized(Head()), feature_map(3, 8, 6, 9))
    assert joins == [2] and set(copies()) == {"triton"}


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize("shape", [(64, 80, 80, 80), (32, 21, 511, 512), (3, 32, 4800, 4800)])
def test_full_size(copies, shape):
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    there = api.conform(x, map_form(shape, x.dtype))
    assert torch.equal(there, x)
    assert torch.equal(api.conform(there, Form(*table_form(*shape)[:2], x.dtype)), x)
    assert_repeats(lambda: [api.conform(x, map_form(shape, x.dtype))])
    assert copies() == ["triton", "triton"]
