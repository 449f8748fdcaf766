"""The public functions as drop-in replacements: known values, views, layouts, autocast, and bad input."""

import itertools

import pytest
import torch
from torch.nn import functional

from convweld.ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from convweld.runtime import context, plans
from convweld.runtime.errors import BackendError, InputError
from tests.ops.depthwise.support import LAYOUTS, compare, evaluate, operands, stock
from tests.support.checks import DEVICE, assert_conforms, backends


@pytest.fixture(params=context.BACKENDS)
def backend(request):
    with context.backend(request.param), context.record() as calls:
        yield request.param
    assert backends(calls, "depthwise") == {request.param}


def tensor(values, *shape):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE).view(shape)


def test_multiplier_orders_filters_by_input_channel(backend):
    x = tensor([1, 10], 1, 2, 1, 1).requires_grad_()
    y = depthwise_conv2d(x, tensor([1, 2, 3, 4], 4, 1, 1, 1))
    y.sum().backward()
    assert (y.flatten().tolist(), x.grad.flatten().tolist()) == ([1, 2, 30, 40], [3, 7])


def test_same_keeps_the_dilation_and_pads_more_after(backend):
    x = tensor([1, 2, 3, 4, 5], 1, 1, 5)

    def filtered(x, taps, **geometry):
        return depthwise_conv1d(x, torch.ones(1, 1, taps, device=DEVICE), **geometry).flatten().tolist()

    assert filtered(x, 3, dilation=2, padding="same") == [4, 6, 9, 6, 8]
    assert filtered(x, 2, padding="same") == [3, 5, 7, 9, 5]
    assert filtered(x, 3, stride=2, padding="same") == [3, 9, 9]
    assert filtered(x[..., :4], 3, stride=2, padding="same") == [6, 7]
    assert filtered(functional.pad(x, (1, 1), mode="reflect"), 3, padding="valid") == [5, 6, 9, 12, 13]


@pytest.mark.parametrize("shape", [(2, 4, 3, 2), (2, 4, 3, 1), (2, 1, 3, 2)])
def test_gradient_in_the_other_layout(shape):
    for layout, other in itertools.permutations(LAYOUTS):
        tensors = operands(shape, (2, 1), layout=layout)
        dy = torch.randn_like(stock(*tensors)).contiguous(memory_format=LAYOUTS[other])
        with context.backend("triton"):
            found = evaluate(depthwise_conv2d, tensors, dy)
        torch.testing.assert_close(found, evaluate(stock, tensors, dy))


def test_views_and_unaligned_storage_after_an_aligned_call():
    x, weight, bias = operands((2, 8, 2, 3), (2, 2), torch.float16, "channels_last")
    expected = compare((x, weight, bias))

    def shifted(whole):
        return whole.new_empty(whole.numel() + 1)[1:].as_strided(whole.shape, whole.stride(), 1).copy_(whole)

    def spaced(whole):
        return whole.new_empty(*whole.shape, 2)[..., 1].copy_(whole)

    for view in (shifted, spaced):
        assert torch.equal(compare([view(whole) for whole in (x, weight, bias)])[0], expected[0])


def test_stride_zero_gradient_and_weight(backend):
    x, weight, bias = operands((2, 4, 3, 3), (2, 2))
    weight = weight[:1].expand(4, 1, 2, 2)
    dy = torch.ones((), device=DEVICE).expand(2, 4, 2, 2)
    found = evaluate(depthwise_conv2d, (x, weight, bias), dy)
    torch.testing.assert_close(found, evaluate(stock, (x, weight, bias), dy))
    assert dy.eq(1).all()


@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_layout_and_gradient_strides(backend, layout, weight_layout):
    x, weight, _ = operands((2, 2, 3, 3), (3, 3), layout=layout)
    weight = weight.to(memory_format=LAYOUTS[weight_layout])
    y, _, dw = evaluate(depthwise_conv2d, (x, weight), torch.ones(2, 2, 2, 1, device=DEVICE), padding=((0, 1), 0))
    assert y.stride() == functional.conv2d(functional.pad(x, (0, 0, 0, 1)).cpu(), weight.cpu(), groups=2).stride()
    assert dw.stride() == weight.stride()


def test_unbatched_image(backend):
    compare(operands((2, 3, 4), (2, 3)), backend, padding=[0, 1], stride=[1, 2])


def test_empty_batch():
    x, weight, bias = operands((0, 4, 5, 5), (3, 3))
    y, dx, dw, db = evaluate(depthwise_conv2d, (x, weight, bias), torch.ones(0, 4, 3, 3, device=DEVICE))
    assert (y.shape, dx.shape) == ((0, 4, 3, 3), x.shape)
    assert not dw.any() and not db.any()


def test_autocast_lowers_the_maps_and_keeps_each_gradient_dtype(backend):
    tensors = operands((2, 4, 4, 4), (3, 3), layout="channels_last")
    dy = torch.randn(2, 4, 2, 2, device=DEVICE).bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        found, usual = evaluate(depthwise_conv2d, tensors, dy), evaluate(stock, tensors, dy)
    assert [result.dtype for result in found] == [torch.bfloat16, *[torch.float32] * 3]
    for results in zip(found, usual, evaluate(stock, [whole.double() for whole in tensors], dy), strict=True):
        assert_conforms(*results, dtype=torch.bfloat16)


@pytest.mark.parametrize("index", range(3))
def test_only_the_needed_gradient_is_computed(index):
    tensors = operands((2, 2, 3, 3), (2, 2))
    tensors[index].requires_grad_()
    with context.backend("triton"), context.record() as calls:
        y = depthwise_conv2d(*tensors)
    found = torch.autograd.grad(y.square().sum(), tensors[index])
    torch.testing.assert_close(found, torch.autograd.grad(stock(*tensors).square().sum(), tensors[index]))
    assert [(call.direction, call.backend) for call in calls] == [("forward", "triton"), ("backward", "triton")]


def test_infinite_gradient_reaches_the_parameters(backend):
    dy = torch.zeros(1, 2, 2, 2, device=DEVICE)
    dy[0, 1, 1, 0] = torch.inf
    _, _, dw, db = evaluate(depthwise_conv2d, operands((1, 2, 3, 3), (2, 2)), dy)
    assert not dw[0].any() and not dw[1].isfinite().any() and db.tolist() == [0, torch.inf]


def test_a_repeated_call_plans_nothing():
    tensors = operands((2, 4, 5, 5), (3, 3))
    depthwise_conv2d(*tensors, padding=[1, 1])
    misses = plans.cache.info().misses
    depthwise_conv2d(*tensors, padding=[1, 1])
    assert plans.cache.info().misses == misses


@pytest.mark.parametrize(
    ("shape", "weight", "arguments", "message"),
    [
        ((2, 4, 5, 5), (6, 1, 3, 3), {}, "weight: .*multiple of 4"),
        ((2, 4, 5, 5), (4, 2, 3, 3), {}, "weight: "),
        ((2, 4, 5, 5), (4, 1, 3), {}, "weight: "),
        ((2, 4, 5, 5), (4, 1, 0, 3), {}, "weight: "),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"dilation": 3}, "weight: .*output is empty"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"padding": ((0, 0), (1, -1))}, "padding: .*at least 0"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"padding": (1, 1, 1, 1)}, "padding: .*each of 2 axes"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"padding": ((1, 1, 1), 0)}, "padding: .*pair"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"padding": "full"}, "padding: .*same"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"stride": 0}, "stride: .*at least 1"),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"dilation": 1.0}, "dilation: "),
        ((2, 4, 5, 5), (4, 1, 3, 3), {"bias": torch.zeros(3)}, r"bias: .*\(4,\)"),
        ((5, 5), (4, 1, 3, 3), {}, "x: "),
        ((2, 0, 5, 5), (4, 1, 3, 3), {}, "x: "),
        ((2, 4, 0, 5), (4, 1, 3, 3), {"padding": 2}, "x: "),
    ],
)
def test_bad_arguments_are_named_with_the_shapes(shape, weight, arguments, message):
    with context.record() as calls, pytest.raises(InputError, match=message) as raised:
        depthwise_conv2d(torch.zeros(shape), torch.zeros(weight), **arguments)
    assert str(shape) in str(raised.value) and str(weight) in str(raised.value)
    assert not calls


def test_bad_tensors():
    x, weight, bias = operands((2, 4, 5), (3,))
    with pytest.raises(InputError, match=r"weight: .*dtype"):
        depthwise_conv1d(x, weight.half())
    with pytest.raises(InputError, match=r"bias: .*device"):
        depthwise_conv1d(x, weight, bias.to("meta"))
    with pytest.raises(InputError, match="weight: expected a tensor"):
        depthwise_conv1d(x, None)
    with context.backend("triton"), pytest.raises(BackendError, match="float64"):
        depthwise_conv1d(x.double(), weight.double())
