"""PyTorch's own tools over the depthwise functions."""

import pytest
import torch

from convweld.ops.depthwise import library
from convweld.ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from convweld.runtime import context
from tests.ops.depthwise.support import LAYOUTS, evaluate, operands, stock
from tests.support.checks import DEVICE, HAS_TORCHSCRIPT, backends

SAME = {"stride": 2, "padding": "same"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("function", "sides"), [(depthwise_conv2d, [(5, 6), (8, 7)]), (depthwise_conv1d, [(9,), (6,)])]
)
def test_compile_takes_changing_shapes_in_one_graph(function, sides):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(
        lambda *tensors: function(*tensors, **SAME), backend=compiler, fullgraph=True, dynamic=True
    )
    for side in sides:
        tensors = operands((2, 4, *side), (3,) * len(side), layout="channels_last")
        dy = torch.randn_like(stock(*tensors, **SAME))
        with context.backend("triton"), context.record() as calls:
            found = evaluate(compiled, tensors, dy)
        torch.testing.assert_close(found, evaluate(stock, tensors, dy, **SAME))
        assert found[0].stride() == function(*tensors, **SAME).stride()
        assert backends(calls, "depthwise") == {"triton"}
    assert len(graphs) == 1 and "convweld.depthwise" in graphs[0].code


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_under_autocast(compiler):
    def layer(x, weight, bias):
        with torch.autocast(DEVICE, torch.bfloat16):
            return depthwise_conv2d(x * 2, weight, bias, padding=((1, 0), 1)).relu()

    tensors = operands((2, 8, 6, 6), (3, 3), layout="channels_last")
    dy = torch.randn_like(layer(*tensors))
    found = evaluate(torch.compile(layer, backend=compiler, fullgraph=True), tensors, dy)
    torch.testing.assert_close(found, evaluate(layer, tensors, dy))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(layout):
    x, weight, bias = (tensor.requires_grad_() for tensor in operands((2, 4, 5, 6), (3, 2), layout=layout))
    arguments = ([2, 1], [1, 0, 0, 2], [1, 1], layout == "channels_last", None)
    torch.library.opcheck(library.depthwise, (x, weight, bias, *arguments))
    with torch.no_grad():
        dy = torch.randn_like(library.depthwise(x, weight, bias, *arguments))
    tensors = (dy, x.detach(), weight.detach(), bias.detach())
    torch.library.opcheck(library.depthwise_backward, (*tensors, *arguments, [True, True, True]))


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators(strict):
    class Layer(torch.nn.Module):
        def forward(self, x, weight, bias):
            return depthwise_conv2d(x, weight, bias, **SAME)

    tensors = operands((2, 4, 6, 5), (3, 3))
    program = torch.export.export(Layer(), tensors, strict=strict)
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    torch.testing.assert_close(program.module()(*tensors), stock(*tensors, **SAME))


def test_double_backward():
    def penalty_gradients(function):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(function(*leaves, **SAME).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    tensors = operands((2, 2, 4, 4), (3, 3))
    with context.backend("triton"), context.record() as calls:
        found = penalty_gradients(depthwise_conv2d)
    torch.testing.assert_close(found, penalty_gradients(stock), rtol=1e-5, atol=1e-3)
    assert backends(calls, "depthwise", "forward") == {"triton"}


def test_gradcheck_with_forward_mode_and_batched_gradients():
    leaves = [tensor.requires_grad_() for tensor in operands((1, 2, 4), (2,), torch.float64)]
    assert torch.autograd.gradcheck(
        lambda *tensors: depthwise_conv1d(*tensors, padding="same"),
        leaves,
        check_forward_ad=True,
        check_batched_grad=True,
    )


def test_per_sample_gradients():
    x, weight, _ = operands((3, 2, 4, 4), (3, 3))

    def per_sample(function):
        loss = torch.func.grad(lambda weight, image: function(image, weight, padding=1).square().sum())
        return torch.func.vmap(loss, in_dims=(None, 0))(weight, x)

    torch.testing.assert_close(per_sample(depthwise_conv2d), per_sample(stock))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs TorchScript")
def test_jit_trace():
    tensors = operands((2, 4, 6, 5), (3, 3))
    traced = torch.jit.trace(lambda *tensors: depthwise_conv2d(*tensors, **SAME), tensors)
    torch.testing.assert_close(traced(*tensors), stock(*tensors, **SAME))
