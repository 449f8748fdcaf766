"""Fewer guards are checked, and every change is still noticed."""

import copy

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.fusion import guards
from convweld.runtime.torch_compat import HOOKS, read_guard
from tests.support.training import noise, randomized


def network():
    class Block(nn.Module):
        gain = 2.0

        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

        def forward(self, x):
            return self.norm(self.conv(x)) * self.gain

    return randomized(nn.Sequential(Block(), Block(), Block()))


def test_an_entry_is_guarded_by_its_identity_alone(monkeypatch):
    kept, needed = [], guards.Sieve.__call__

    def watched(sieve, candidates):
        found = needed(sieve, candidates)
        kept.extend(read_guard(each).path for each, stays in zip(candidates, found, strict=True) if stays)
        return found

    monkeypatch.setattr(guards.Sieve, "__call__", watched)
    with cw.backend("reference"):
        cw.fuse(network())(noise((2, 8, 3, 3)))
    assert sum(path.endswith("['norm'].forward") for path in kept) == 3
    assert not any(".forward." in path for path in kept)
    assert sum(path.endswith("['norm']).forward") for path in kept) == 1
    assert not any(path.endswith(HOOKS) for path in kept if path.startswith("L["))
    assert sum(path.endswith("['conv'].stride") for path in kept) == 3


CHANGES = {
    "a class's attribute": lambda block: setattr(type(block), "gain", 3.0),
    "the class": lambda block: setattr(block, "__class__", type("Louder", (type(block),), {"gain": 5.0})),
    "a forward": lambda block: setattr(block.norm, "forward", torch.sin),
    "a hook": lambda block: block.conv.register_forward_hook(lambda _, __, out: out.abs()),
    "a hook before": lambda block: block.register_forward_pre_hook(lambda _, args: args[0].abs()),
    "a backward hook": lambda block: block.norm.register_full_backward_hook(lambda _, given, __: (given[0].abs(),)),
    "a hook before backward": lambda block: block.norm.register_full_backward_pre_hook(lambda _, at: (at[0].abs(),)),
    "all hooks at once": lambda block: setattr(block.norm, "_forward_hooks", {0: lambda _, __, out: out.abs()}),
    "a shorter stride": lambda block: setattr(block.conv, "stride", (2,)),
    "a setting": lambda block: setattr(block.norm, "eps", 0.5),
    "the mode": lambda block: block.norm.eval(),
    "a layer": lambda block: setattr(block, "norm", nn.Tanh()),
    "a frozen weight": lambda block: block.conv.weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_last_of_like_blocks_takes_effect(change):
    stock, x = network(), noise((2, 8, 3, 3))
    fused, found = cw.fuse(copy.deepcopy(stock)), []
    with cw.backend("reference"):
        for model in fused, stock, fused, stock:
            model(x)
        for model in fused, stock:
            CHANGES[change](model[2])
            (out := model(x)).sin().sum().backward()
            found.append((out, model[2].conv.weight.grad is None))
    torch.testing.assert_close(*found)
    # Backward hooks show only here. This gradient has been through three norms' sums.
    torch.testing.assert_close(fused[0].conv.weight.grad, stock[0].conv.weight.grad, rtol=1e-4, atol=1e-4)


class Reading(nn.Module):
    """Its own code looks at a parameter, and the trace keeps what it saw."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, bias=False)

    def forward(self, x):
        weight = self.conv.weight
        return self.conv(x.to(weight.dtype)) * (weight.shape[0] + weight.stride(1) + weight.requires_grad)


IN_PLACE = {
    "frozen": lambda weight: weight.requires_grad_(False),
    "pruned": lambda weight: setattr(weight, "data", weight.data[:4]),
    "widened": lambda weight: setattr(weight, "data", weight.data.double()),
    "laid out": lambda weight: setattr(weight, "data", weight.data.contiguous(memory_format=torch.channels_last)),
}


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_parameter_that_stays_the_same_object_is_looked_at_again(change):
    model, x = cw.fuse(randomized(Reading())), noise((2, 8, 3, 3))
    with cw.backend("reference"):
        model(x), model(x)
        IN_PLACE[change](model.conv.weight)
        torch.testing.assert_close(model(x), cw.unfuse(copy.deepcopy(model))(x))
