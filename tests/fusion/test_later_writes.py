"""A map that stock does not save for backward may be changed in place after forward, though our backward reads it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import convweld as cw
from convweld.graph import autograd
from tests.support.checks import DEVICE, backends
from tests.support.training import feature_map, noise, randomized

READERS = {
    "frozen norm": lambda self, x, z: F.relu(self.frozen(z)),
    "frozen shortcut": lambda self, x, z: F.relu(self.unit(x) + self.frozen(z)),
    "residual": lambda self, x, z: F.silu(self.unit(x) + z),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


class Model(nn.Module):
    def __init__(self, read, body):
        super().__init__()
        self.unit = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.frozen = FrozenBatchNorm2d(8)
        self.read, self.body = read, body

    def forward(self, x, z):
        return self.body(self, x, z)


def written_after(self, x, z):
    z = z * 2
    out = self.read(self, x, z)
    z.mul_(-0.5)
    return out, z * 2


def written_through_a_view(self, x, z):
    z = z * 2
    half = z[:, :4]
    out = self.read(self, x, z)
    half.neg_()
    return out, z * 2


def returned(self, x, z):
    z = z * 2
    return self.read(self, x, z), z


def given(self, x, z):
    return self.read(self, x, z), z


def recomputed(self, x, z):
    """Hooks on saved tensors check no versions, so this one would be wrong in silence."""

    def part(x, z):
        out, z = written_after(self, x, z)
        return out, z.square()

    out, z = checkpoint(part, x, z, use_reentrant=False)
    return out, z * 2


def step(model, *, z_trains=True):
    leaves = [
        noise((2, 8, 5, 5), seed).contiguous(memory_format=torch.channels_last).requires_grad_() for seed in (1, 2)
    ]
    with cw.backend("triton"), cw.record() as calls:
        out, z = model(leaves[0], leaves[1].clone() if z_trains else leaves[1].detach())
        z.mul_(-3)
        loss = (out * noise(out.shape, 1)).sum() + z.sum()
        wanted = [tensor for tensor in (*leaves, *model.parameters()) if tensor.requires_grad]
        gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
    return gradients, backends(calls, "batch_norm")


def assert_same(stock, wrap=lambda model: model, **options):
    found, used = step(wrap(cw.fuse(copy.deepcopy(stock))), **options)
    torch.testing.assert_close(found, step(stock, **options)[0], rtol=1e-3, atol=1e-3)
    assert used == {"triton"}


@each_reader
@pytest.mark.parametrize("body", [written_after, written_through_a_view, returned, given, recomputed])
def test_gradients_are_stocks(read, body):
    assert_same(randomized(Model(read, body)))


@each_reader
def test_under_the_users_own_compile(read):
    stock = randomized(Model(read, written_after))
    assert_same(stock, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))


def test_a_convolution_that_has_no_backward_saves_nothing():
    def read(self, x, z):
        return F.silu(self.unit[1](self.fixed(z)) + z)

    stock = Model(read, given)
    stock.fixed = nn.Conv2d(8, 8, 1, bias=False).requires_grad_(False)
    assert_same(randomized(stock), z_trains=False)


def test_a_frozen_norm_called_alone():
    stock, found = randomized(Model(None, None)), []
    leaf = feature_map(2, 8, 5, 5).requires_grad_()
    for model in stock, cw.fuse(copy.deepcopy(stock)):
        with cw.backend("triton"), cw.record() as calls:
            out = model.frozen(z := leaf.clone())
            z.zero_()
            found.append(torch.autograd.grad(out.square().sum(), leaf))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert backends(calls, "batch_norm") == {"triton"}


@pytest.mark.parametrize(
    ("forward", "copies"),
    [
        (lambda self, x, z: F.silu(self.unit(x) + z), 1),
        (lambda self, x, z: F.silu(self.unit(x) + z.neg().neg_()), 0),  # nobody else can reach it
        (lambda self, x, z: F.silu(self.unit(z) + z), 0),  # stock saves it too
        (lambda self, x, z: F.relu(self.unit(x) + z), 0),  # backward has a mask instead
    ],
)
def test_only_a_map_at_risk_is_copied(monkeypatch, forward, copies):
    makers, apply = [], autograd.apply

    def watched(call, *inputs):
        makers.extend(tensor.grad_fn.name() for tensor in inputs if tensor.grad_fn)
        return apply(call, *inputs)

    monkeypatch.setattr(autograd, "apply", watched)
    model = cw.fuse(Model(None, forward).to(DEVICE))
    with cw.backend("triton"):
        model(*(feature_map(2, 8, 5, 5).requires_grad_() * 2 for _ in range(2)))
    assert makers and sum(name.startswith("Clone") for name in makers) == copies


def test_a_chunk_whose_base_is_changed_later():
    """Autograd then refuses every question about the chunk's history, so capture must not ask one."""

    def forward(self, x, z):
        both = torch.cat([x, z], 1)
        self.unit(both.chunk(2, 1)[1])
        return self.unit(x), both.mul_(0.5) * 2

    stock = randomized(Model(None, forward))
    assert_same(stock)
    inputs = [feature_map(2, 8, 5, 5).requires_grad_() for _ in range(2)]
    assert "Captured as 1 graph" in str(cw.explain(cw.fuse(stock), *inputs))
