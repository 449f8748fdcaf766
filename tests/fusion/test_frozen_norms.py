"""Frozen norms that are written as arithmetic, and arithmetic that only looks like one."""

import copy

import pytest
import torch
from torch import nn

import convweld as cw
from tests.support.checks import backends
from tests.support.training import assert_step_conforms, feature_map, randomized, step


class Layer(nn.Module):
    def __init__(self, normalize):
        super().__init__()
        self.conv, self.normalize, self.eps = nn.Conv2d(8, 8, 1, bias=False), normalize, 1e-3
        for name in "weight", "bias", "running_mean", "running_var":
            self.register_buffer(name, torch.ones(8))

    def forward(self, x):
        return self.normalize(self, self.conv(x)).relu()

    def terms(self):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale


def applied(x, scale, shift):
    return x * scale.view(1, -1, 1, 1) + shift.view(1, -1, 1, 1)


def cast(self, x):
    scale, shift = (each.reshape(1, -1, 1, 1) for each in self.terms())
    return x * scale.to(x.dtype) + shift.to(x.dtype)


def divided(self, x):
    scale = self.weight[:, None, None] / torch.sqrt(self.eps + self.running_var[:, None, None])
    return (self.bias[:, None, None] - scale * self.running_mean[:, None, None]) + scale * x


def without_eps(self, x):
    scale = self.weight * self.running_var.rsqrt()
    return applied(x, scale, self.bias - self.running_mean * scale)


def scale_used_again(self, x):
    scale, shift = self.terms()
    return applied(x, scale, shift) * scale.mean()


def other_scale(self, x):
    return applied(x, self.terms()[0], self.bias - self.running_mean * self.weight)


def divided_by_rsqrt(self, x):
    scale = self.weight / self.running_var.rsqrt()
    return applied(x, scale, self.bias - self.running_mean * scale)


def along_the_width(self, x):
    scale, shift = self.terms()
    return x * scale + shift


def shuffled(self, x):
    scale, shift = self.terms()
    return applied(x, scale[[1, 0, 2, 3, 4, 5, 6, 7]], shift)


def changed_on_the_way(self, x):
    scale, shift = self.terms()
    self.running_var.add_(1)
    return applied(x, scale, shift)


def rounded_on_the_way(self, x):
    return applied(x, *(each.to(torch.bfloat16).to(x.dtype) for each in self.terms()))


def norm_backends(normalize, autocast=None):
    model, x = randomized(Layer(normalize)), feature_map(3, 8, 5, 8)
    return backends(assert_step_conforms(model, x, autocast=autocast), "batch_norm")


@pytest.mark.parametrize("normalize", [cast, divided, without_eps, scale_used_again])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_each_spelling_fuses(normalize, autocast):
    assert norm_backends(normalize, autocast) == {"triton"}


@pytest.mark.parametrize(
    "normalize", [other_scale, divided_by_rsqrt, along_the_width, shuffled, changed_on_the_way, rounded_on_the_way]
)
def test_other_arithmetic_runs_as_it_is(normalize):
    assert not norm_backends(normalize)


def test_a_trained_vector_gets_its_gradient():
    model = randomized(Layer(cast))
    model.weight = nn.Parameter(model.weight)
    assert_step_conforms(model, feature_map(3, 8, 5, 8))


def test_later_changes_of_eps_and_statistics_take_effect():
    stock, x = randomized(Layer(cast)), feature_map(3, 8, 5, 8)
    fused = cw.fuse(copy.deepcopy(stock))
    for eps in 1e-3, 0.5, 2.0:
        for model in stock, fused:
            model.eps = eps
            model.running_mean.add_(0.1)
        with cw.backend("triton"), cw.record() as calls:
            torch.testing.assert_close(step(fused, [x]), step(stock, [x]), rtol=1e-4, atol=1e-4)
        assert backends(calls, "batch_norm") == {"triton"}
