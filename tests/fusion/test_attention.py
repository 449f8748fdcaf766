import pytest
import torch
from torch import nn

import convweld as cw
from convweld.fusion import attention
from tests.support.checks import assert_conforms, backends
from tests.support.training import assert_step_conforms, feature_map, noise, randomized

HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(attention, "LEAST_ELEMENTS", 1)


class Attention(nn.Module):
    """The softmax is widened as autocast does it on a GPU."""

    def __init__(self, shows_weights=False):
        super().__init__()
        self.project = nn.Sequential(nn.Conv2d(8, 24, 1, bias=False), nn.BatchNorm2d(24))
        self.shows_weights = shows_weights

    def forward(self, x):
        query, key, value = self.project(x).flatten(2).chunk(3, 1)
        scores = query.transpose(1, 2) @ key * 0.3
        weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))
        return weights if self.shows_weights else value @ weights.transpose(1, 2)


def test_a_softmax_that_only_products_read_stays_narrow():
    calls = assert_step_conforms(randomized(Attention()), feature_map(2, 8, 4, 4), autocast=HALF)
    assert backends(calls, "softmax", "forward") == backends(calls, "softmax", "backward") == {"triton"}


def test_one_that_the_user_sees_is_stocks():
    calls = assert_step_conforms(randomized(Attention(shows_weights=True)), feature_map(2, 8, 4, 4), autocast=HALF)
    assert not backends(calls, "softmax")


@pytest.mark.parametrize("shape", [(3, 16, 24), pytest.param((256, 400, 400), marks=pytest.mark.gpu)])
def test_rows_with_one_large_probability_keep_both_derivatives(shape):
    x, gradient = noise(shape).to(HALF), noise(shape).to(HALF).mT.contiguous().mT
    x[..., 0] += 12

    def derivatives(function, x):
        x = x.detach().requires_grad_()
        first = torch.autograd.grad(function(x), x, gradient.to(x.dtype))[0]
        again = torch.autograd.grad(function(x), x, gradient.to(x.dtype), create_graph=True)[0]
        return first, torch.autograd.grad(again.square().sum(), x)[0]

    with cw.backend("triton"), cw.record() as calls:
        ours = derivatives(lambda x: attention._softmax(x, -1), x)
    stock = derivatives(lambda x: x.softmax(-1, torch.float32).to(HALF), x)
    for sides in zip(ours, stock, derivatives(lambda x: x.softmax(-1), x.double()), strict=True):
        assert_conforms(*sides)
    assert "triton" in backends(calls, "softmax", "backward")
