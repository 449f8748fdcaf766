"""One forward and backward of a module three ways: ours, stock, and stock in float64."""

import contextlib
import copy
import math

import torch
from torch import nn

import convweld as cw
from tests.support.checks import DEVICE, assert_conforms

_CHANNELS_LAST = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}  # a line has none


def noise(shape, seed=None):
    """Small tensors are drawn on the CPU, so that a test sees the same numbers on every machine."""
    source = "cpu" if math.prod(shape) < 2**20 else DEVICE
    generator = None if seed is None else torch.Generator(source).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=source).to(DEVICE)


def feature_map(*shape, dtype=torch.float32, channels_last=True):
    """Random values that are neither centred nor of unit size."""
    values = (noise(shape) * 1.7 + 0.6).to(dtype)
    return values.contiguous(memory_format=_CHANNELS_LAST[len(shape)]) if channels_last else values


def col(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE).view(-1, 1, 1, 1)


@torch.no_grad()
def randomized(model):
    """The model on the test device, its norms' parameters and statistics away from their defaults."""
    for module in model.modules():
        if hasattr(module, "running_var") or isinstance(module, nn.GroupNorm | nn.LayerNorm):
            for name, low, high in (
                ("weight", 0.5, 1.5),
                ("bias", -0.5, 0.5),
                ("running_mean", -1, 1),
                ("running_var", 0.5, 2),
            ):
                if getattr(module, name, None) is not None:
                    getattr(module, name).uniform_(low, high)
    return model.to(DEVICE)


def step(model, inputs, autocast=None, forward=None, differentiate=True):
    """Everything that one step produces, by name."""
    inputs = [given.detach().requires_grad_(differentiate) for given in inputs]
    torch.manual_seed(1)
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None), torch.set_grad_enabled(differentiate):
        out = (model if forward is None else forward)(*inputs)
    found = {"output": out}
    if differentiate:
        out.backward((noise(out.shape, seed=2) + 0.3).bfloat16().to(out.dtype))
        found |= {f"input {index}": given.grad for index, given in enumerate(inputs)}
        found |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: value for name, value in (found | dict(model.named_buffers())).items() if value is not None}


def repeatable_step(model, *arguments, **options):
    """A function that takes one step of a fused copy of the model, each time from the same state."""
    fused = cw.fuse(copy.deepcopy(model))

    def run():
        fused.load_state_dict(model.state_dict())
        fused.zero_grad()
        return {name: value.clone() for name, value in step(fused, *arguments, **options).items()}

    return run


def assert_pool_conforms(sides, names, dtype):
    """Vectors of a few values each, judged as one: the worst of eight errors varies by more than twofold by chance.

    A gradient that a later norm cancels has nothing to be relative to. Ours is at most twice as large as stock's.
    """
    sizes = {name: sides[2][name].abs().max() for name in names}
    if cancelled := [name for name in names if sizes[name] < 1e-8]:
        ours, stock = (torch.cat([side[name] for name in cancelled]).norm() for side in sides[:2])
        assert ours <= 2 * stock, f"{cancelled}: {ours:.3g}, stock's {stock:.3g}"
    if rest := [name for name in names if name not in cancelled]:
        pools = (torch.cat([side[name] / float(sizes[name]) for name in rest]) for side in sides)
        assert_conforms(*pools, str(rest), dtype)


def assert_step_conforms(model, *inputs, backend="triton", autocast=None, differentiate=True, fuse=True, pooled=()):
    """Check a fused copy of the model, or a ResNetUnit itself, against stock. Returns the recorded calls."""
    ours, stock, exact = copy.deepcopy(model), copy.deepcopy(model), copy.deepcopy(model).double()
    with cw.backend(backend), cw.record() as calls:
        found = step(cw.fuse(ours) if fuse else ours, inputs, autocast, differentiate=differentiate)
    with stock_units():
        expected = step(stock, inputs, autocast, differentiate=differentiate)
        oracle = step(exact, [given.double() for given in inputs], differentiate=differentiate)
    assert found.keys() == expected.keys()
    assert_pool_conforms((found, expected, oracle), pooled, autocast)
    for name in found.keys() - set(pooled):
        if found[name].is_floating_point():
            assert_conforms(found[name], expected[name], oracle[name], name, autocast)
        else:
            assert torch.equal(found[name], expected[name]), name
    return calls


ACTIVATIONS = {
    None: nn.Identity(),
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "silu": nn.SiLU(),
    "hardswish": nn.Hardswish(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "leaky_relu": nn.LeakyReLU(),
}


@contextlib.contextmanager
def stock_units():
    """Run every ResNetUnit as this file spells it out, so that the oracle shares no code with the product."""

    def forward(unit, x, z=None):
        out = unit.bn(unit.conv(x))
        if z is not None:
            out = out + (z if unit.shortcut_conv is None else unit.shortcut_bn(unit.shortcut_conv(z)))
        return ACTIVATIONS[unit.act](out)

    original, cw.nn.ResNetUnit.forward = cw.nn.ResNetUnit.forward, forward
    try:
        yield
    finally:
        cw.nn.ResNetUnit.forward = original
