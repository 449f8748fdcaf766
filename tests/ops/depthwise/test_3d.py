"""3-D depthwise convolution against stock PyTorch in float64: its kernels, and the contract that it shares with 2-D."""

import itertools

import pytest
import torch
from torch.nn import functional

import convweld as cw
from convweld.ops.depthwise import block_configs, library
from convweld.ops.depthwise.api import in_compiled_graph
from convweld.runtime import context, plans
from convweld.runtime.errors import InputError
from tests.ops.depthwise.support import LAYOUTS_3D, compare, evaluate, operands, ours, stock
from tests.support.checks import DEVICE, assert_conforms, ran

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
BLOCKED = {("triton", "blocked")}

# name: family, input, taps, dtype, multiplier, geometry
CASES = {
    "3x3x3": ("blocked", (1, 4, 2, 3, 12), (3, 3, 3), BF16, 1, {"padding": 1}),
    "stride 2": ("blocked", (1, 2, 5, 6, 10), (3, 3, 3), F16, 1, {"stride": 2, "padding": 1}),
    "a program a plane of taps": ("blocked", (1, 2, 3, 2, 4), (2, 3, 5), BF16, 1, {"padding": "same"}),
    "5x1x1, several blocks of channels": ("blocked", (1, 96, 3, 1, 2), (5, 1, 1), F16, 1, {"padding": (2, 0, 0)}),
    "dilated": ("blocked", (1, 3, 7, 5, 7), (2, 2, 2), F32, 1, {"stride": (3, 1, 1), "dilation": (2, 2, 3)}),
    "padding past the taps": ("blocked", (1, 2, 2, 2, 4), (1, 2, 2), F16, 1, {"padding": ((2, 1), (3, 0), (6, 3))}),
    "multiplier": ("general", (2, 2, 2, 3, 3), (2, 3, 1), BF16, 2, {"padding": 1}),
    "stride 3": ("general", (1, 3, 5, 7, 4), (3, 2, 1), F32, 1, {"stride": (2, 3, 1), "dilation": 2, "padding": 1}),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS_3D)
@pytest.mark.parametrize("name", CASES)
def test_triton(name, layout):
    family, shape, taps, dtype, multiplier, geometry = CASES[name]
    if layout == "nchw":  # a program a channel, which is slow to interpret
        shape = (shape[0], min(shape[1], 2), *shape[2:])
    compare(operands(shape, taps, dtype, layout, multiplier), "triton", family, **geometry)


def test_a_weight_gradient_in_parts_of_several_items(monkeypatch):
    shared = []
    monkeypatch.setattr(block_configs, "parts", lambda problem, choice, programs, items: shared.append(items) or 2)
    plans.cache.clear()
    compare(operands((2, 64, 5, 1, 2), (2, 1, 1), BF16, "channels_last"), "triton", "blocked", padding="same")
    assert shared == [3]


@pytest.mark.parametrize("backend", ["vendor", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS_3D)
def test_other_back_ends(backend, layout):
    for name in ("stride 2", "padding past the taps", "multiplier", "stride 3"):
        _, shape, taps, dtype, multiplier, geometry = CASES[name]
        compare(operands(shape, taps, dtype, layout, multiplier), backend, **geometry)


@pytest.mark.parametrize(("spoiled", "layout"), [("x", "nchw"), ("x", "channels_last"), ("dy", "channels_last")])
def test_infinities_and_nan_reach_what_they_do_in_stock(spoiled, layout):
    """The blocks of dy overhang it both ways, and so lie over inputs that some taps never meet."""
    x, weight, bias = operands((1, 2, 3, 4, 5), (2, 2, 3), BF16, layout)
    dy = torch.randn(1, 2, 2, 3, 3, device=DEVICE).bfloat16()
    tensor = x if spoiled == "x" else dy
    tensor[0, 0, -1, -1, 2], tensor[0, 1, 0, 1, -1] = torch.inf, torch.nan
    with context.backend("triton"), context.record() as calls:
        found = evaluate(ours, (x, weight, bias), dy)
    exact = evaluate(stock, [whole.cpu().double() for whole in (x, weight, bias)], dy.cpu())
    for result, wanted in zip(found, exact, strict=True):
        torch.testing.assert_close(result.cpu(), wanted.bfloat16(), equal_nan=True)
    assert ran(calls, "depthwise") == BLOCKED


@pytest.mark.parametrize(("layout", "weight_layout"), list(itertools.product(LAYOUTS_3D, repeat=2)))
def test_output_layout_and_gradient_strides(layout, weight_layout):
    x, weight, _ = operands((2, 2, 3, 2, 3), (2, 1, 2), layout=layout)
    weight = weight.to(memory_format=LAYOUTS_3D[weight_layout])
    y, _, dw = compare((x, weight), "triton", "blocked")
    last = "channels_last" in (layout, weight_layout)
    assert y.stride() == torch.empty(y.shape, memory_format=LAYOUTS_3D["channels_last" if last else "nchw"]).stride()
    assert y.stride() == functional.conv3d(x, weight, groups=2).stride()
    assert dw.stride() == weight.stride()


def test_an_unbatched_volume_and_a_weight_with_its_axes_in_another_order():
    x, weight, bias = operands((2, 3, 3, 4), (2, 3, 2))
    weight = weight.transpose(2, 4).contiguous().transpose(2, 4)
    assert compare((x, weight, bias), "triton", "blocked")[2].stride() == weight.stride()


def test_autocast_and_the_gradient_of_the_bias_alone():
    x, weight, bias = operands((2, 2, 3, 2, 3), (2, 1, 2))
    dy = torch.randn(2, 2, 2, 2, 2, device=DEVICE).bfloat16()
    with torch.autocast(DEVICE, BF16), context.backend("triton"), context.record() as calls:
        y, db = evaluate(lambda bias: cw.depthwise_conv3d(x, weight, bias), (bias,), dy)
        usual = stock(x, weight, bias)
    assert_conforms(y, usual, stock(x.double(), weight.double(), bias.double()))
    torch.testing.assert_close(db, dy.float().sum((0, 2, 3, 4)))
    assert [(call.backend, call.kernel) for call in calls] == [("triton", "blocked"), ("triton", "general")]


@pytest.mark.parametrize(
    ("shape", "weight", "arguments", "message"),
    [
        ((4, 5, 5), (4, 1, 3, 3, 3), {}, "x: .*depth, height, width"),
        ((2, 4, 5, 5, 5), (4, 1, 3, 3), {}, "weight: .*depth, height, width"),
        ((2, 4, 2, 5, 5), (4, 1, 3, 3, 3), {}, "weight: .*output is empty"),
        ((2, 4, 5, 5, 5), (4, 1, 3, 3, 3), {"stride": (2, 2)}, "stride: .*each of 3 axes"),
    ],
)
def test_bad_arguments(shape, weight, arguments, message):
    with context.record() as calls, pytest.raises(InputError, match=message):
        cw.depthwise_conv3d(torch.zeros(shape), torch.zeros(weight), **arguments)
    assert not calls


def test_second_derivatives_and_vmap():
    tensors, geometry = operands((2, 2, 3, 2, 3), (2, 1, 2)), {"stride": (2, 1, 1), "padding": "same"}

    def derivatives(function):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(function(*leaves, **geometry).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)
        return *second, torch.func.vmap(lambda x: function(x, *tensors[1:], **geometry))(tensors[0])

    with context.backend("triton"), context.record() as calls:
        found = derivatives(ours)
    torch.testing.assert_close(found, derivatives(stock), rtol=1e-5, atol=1e-3)
    assert ran(calls, "depthwise", "forward") >= BLOCKED


@pytest.mark.parametrize("function", [cw.depthwise_conv3d, in_compiled_graph])
def test_compile(function):
    torch.compiler.reset()
    tensors, padding = operands((2, 2, 3, 2, 3), (2, 1, 2), layout="channels_last"), ((1, 0), (0, 1), (2, 1))
    dy = torch.randn_like(stock(*tensors, padding=padding))
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda *given: function(*given, 1, padding, 1), backend=compiler, fullgraph=True)
    with context.backend("triton"), context.record() as calls:
        found = evaluate(compiled, tensors, dy)
    torch.testing.assert_close(found, evaluate(stock, tensors, dy, padding=padding))
    assert found[0].is_contiguous(memory_format=torch.channels_last_3d) and ran(calls, "depthwise") == BLOCKED
    assert "convweld.depthwise" in graphs[0].code


@pytest.mark.parametrize("layout", LAYOUTS_3D)
def test_the_operators_fake_results_are_true(layout):
    tensors = operands((2, 4, 3, 5, 6), (2, 3, 2), layout=layout)
    arguments = ([1, 2, 1], [0, 1, 1, 0, 0, 2], [1, 1, 1], layout == "channels_last", None)
    dy = library.depthwise(*tensors, *arguments)
    torch.library.opcheck(library.depthwise, (*tensors, *arguments), test_utils="test_faketensor")
    backward = (dy, *tensors, *arguments, [True] * 3)
    torch.library.opcheck(library.depthwise_backward, backward, test_utils="test_faketensor")
