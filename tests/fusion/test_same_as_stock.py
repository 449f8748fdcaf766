"""Ordinary Python means what it meant, and the user's code sees what it would see in stock PyTorch."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

import convweld as cw
from tests.support.checks import DEVICE, backends, ran
from tests.support.training import feature_map, noise, randomized

SHAPES = [(2, 8, 6, 6), (2, 8, 6, 6), (3, 8, 5, 4)]


def unit():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())


def around(forward, **methods):
    def __init__(self):
        nn.Module.__init__(self)
        self.unit, self.second = unit(), unit()
        self.scale, self.gain = nn.Parameter(torch.tensor(1.5)), 0

    return type("Model", (nn.Module,), {"__init__": __init__, "forward": forward, **methods})


def pair(forward, **methods):
    stock = randomized(around(forward, **methods)())
    return cw.fuse(copy.deepcopy(stock)), stock


def images(*shape):
    return feature_map(*shape or SHAPES[0], channels_last=False).requires_grad_()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def assert_same(fused, stock, use=lambda model, x: model(x), shapes=SHAPES, together=True):
    """At each shape: what `use` returns and its strides, the gradients and the buffers. Our kernels must have run."""
    for shape in shapes:
        x, results = images(*shape), []
        for model in stock, fused:
            with cw.backend("triton"), cw.record() as calls:
                out = use(model, x)
                gradients = torch.autograd.grad(
                    (out * noise(out.shape, 1)).sum(), [x, *model.parameters()], allow_unused=True
                )
            results.append([out, gradients, list(model.buffers()), out.stride(), gradients[0].stride()])
        assert_close(results[1], results[0])
        assert backends(calls, "batch_norm", "forward") == {"triton"}
        assert not together or ("triton", "conv_forward") in ran(calls, "conv")


def halves_a_size(self, x):
    h = x.shape[2]
    half = h
    half //= 2
    return self.unit(x) * h + half


def matches_a_shape(self, x):
    match x.shape:
        case (_, 8, 6, _):
            return self.unit(x) * 2
        case _:
            return self.unit(x) * 3


def bump(module):
    module.gain += 1


def has_side_effects(self, x):
    bump(self)
    y = self.unit(x) * self.gain
    bump(self)
    return y + self.gain


def shares_a_norm(self, x):
    norm = self.unit[1]
    first, second = norm(self.unit[0](x)), norm(self.second[0](x * 3))
    return second.relu() * 2 + first.relu()


def extends_a_list(self, x):
    parts = list(self.unit(x).chunk(2, 1))
    parts.extend(part.sin() for part in (parts[0], parts[-1]))
    parts += self.second(x).chunk(2, 1)
    return torch.cat(parts, 1)


def checks_shapes(self, x):
    assert x.shape[1] == 8
    y = self.unit(x)
    return nn.functional.pad(y, (0, 0, 0, 1)) if y.shape[2] % 2 else y


def writes_through(view):
    def forward(self, x):
        y = self.unit(x) + 1
        view(y)[:, :3] = 0
        return y

    return forward


class Viewing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.view(-1) * 2).view(gradient.shape)


def breaks_between(self, x):
    y = self.unit[2](self.unit[1](self.unit[0](x)))
    print(end="")
    return self.second[2](self.second[1](self.second[0](y)))


def transposes_in_place(self, x):
    y = self.unit(x) + self.second(x)
    return y.transpose_(2, 3)


FORWARDS = {
    "an augmented assignment on a size": halves_a_size,
    "a hashed size": lambda self, x: self.unit(x) * (3 if x.shape[1] in {8, 16} else 1),
    "a hashed dtype": lambda self, x: self.unit(x) * {torch.float32: 3}.get(x.dtype, 1),
    "a test of type": lambda self, x: self.unit(x) * (self.scale if isinstance(self.scale, nn.Parameter) else 7),
    "a test of identity": lambda self, x: self.unit(x) * (2 if x.grad_fn is None else 5),
    "a match on a shape": matches_a_shape,
    "a negative base to the power of a size": lambda self, x: self.unit(x) * (-2.0) ** x.shape[0],
    "side effects": has_side_effects,
    "one norm twice": shares_a_norm,
    "lists of tensors": extends_a_list,
    "shape checks": checks_shapes,
    "a write through a view": writes_through(lambda y: y.view(len(y), -1)),
    "a write through flatten": writes_through(lambda y: y.flatten(1)),
    "a function that views": lambda self, x: self.second(Viewing.apply(self.unit(x))),
    "a graph break between inline layers": breaks_between,
    "strides read": lambda self, x: (y := self.unit(x)) * y.stride(1) * (2 if y.is_contiguous() else 3),
    "as_strided": lambda self, x: self.unit(x).as_strided((4, 4), (5, 1)) * 1,
    "a transpose in place": transposes_in_place,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_does_what_it_did(name):
    fused, stock = pair(FORWARDS[name])
    assert_same(fused, stock)
    assert fused.gain == stock.gain


def test_a_forward_that_is_replaced_after_the_first_call():
    fused, stock = pair(lambda self, x: self.unit(x))
    assert_same(fused, stock, shapes=SHAPES[:1])
    type(stock).forward = lambda self, x: self.second(x) * 2
    assert_same(fused, stock)


@dataclasses.dataclass
class Features:
    last: torch.Tensor


def keeps(self, x):
    self.kept = self.unit(x)


@pytest.mark.parametrize(
    ("forward", "read"),
    [
        (lambda self, x: Features(self.unit(x)), lambda model, x: model(x).last),
        (lambda self, x: {"maps": [(self.unit(x),)]}, lambda model, x: model(x)["maps"][0][0]),
        (keeps, lambda model, x: model(x) or model.kept),
    ],
)
def test_a_map_that_leaves_in_any_way_can_be_viewed(forward, read):
    assert_same(*pair(forward), lambda model, x: read(model, x).view(len(x), -1))


@pytest.mark.parametrize("filters, size", [(1, 3), (8, 6)], ids=["one channel", "one pixel"])
def test_layers_after_a_normed_map_that_is_in_both_layouts_at_once(filters, size):
    narrow = nn.Conv2d(8, filters, size, bias=False), nn.BatchNorm2d(filters)
    stock = randomized(nn.Sequential(*narrow, nn.Conv2d(filters, 8, 3, padding=2, bias=False), nn.BatchNorm2d(8)))
    fused, x = cw.fuse(copy.deepcopy(stock)), feature_map(4, 8, 6, 6, channels_last=True)
    with cw.backend("triton"), cw.record() as calls:
        found, expected = fused(x), stock(x)
    assert_close(found, expected)
    assert found.stride() == expected.stride() and backends(calls, "batch_norm", "forward") == {"triton"}


@pytest.mark.parametrize(
    "filters, size, between",
    [(1, 3, [nn.ReLU()]), (1, 3, [nn.Upsample(6)]), (8, 6, [nn.ReLU(), nn.Upsample(6)])],
    ids=["one channel, activated", "one channel, upsampled", "one pixel"],
)
def test_layers_after_a_stock_call_on_a_map_that_is_in_both_layouts_at_once(filters, size, between):
    layers = unit(), nn.Conv2d(8, filters, size), *between, nn.Conv2d(filters, 8, 3), nn.BatchNorm2d(8)
    stock, x = randomized(nn.Sequential(*layers)), feature_map(4, 8, 6, 6, channels_last=True)
    assert cw.fuse(copy.deepcopy(stock))(x).stride() == stock(x).stride()


def test_the_inputs_gradient_can_be_viewed():
    fused, _ = pair(lambda self, x: self.unit(x) + x)
    x, seen = images(), []
    between = x * 2
    between.register_hook(lambda gradient: seen.append(gradient.view(2, -1)))
    with cw.backend("triton"), cw.record() as calls:
        (gradient,) = torch.autograd.grad(fused(between).square().sum(), x)
    assert torch.equal(gradient.view(2, -1), 2 * seen[0]) and backends(calls, "conv", "backward") == {"triton"}


def test_modules_keep_their_exact_types_and_no_class_is_made():
    registered = []

    class Registering(nn.Module):
        def __init_subclass__(cls):
            registered.append(cls)

        def forward(self, x):
            return self.unit(x) * (2 if type(self.unit) is nn.Sequential else 5)

    stock = Registering()
    stock.unit = randomized(unit())
    fused = cw.fuse(copy.deepcopy(stock))
    assert_same(fused, stock, shapes=SHAPES[:1])
    assert list(map(type, fused.modules())) == list(map(type, stock.modules())) and not registered


def test_children_and_other_methods_are_fused():
    def __init__(self):
        nn.Module.__init__(self)
        self.conv, self.norm, _ = self.unit = unit()

    fused, stock = pair(None, __init__=__init__, forward_features=lambda self, x: self.norm(self.conv(x)).relu())
    assert_same(fused, stock, lambda model, x: model.forward_features(x), SHAPES[:1])
    assert_same(fused, stock, lambda model, x: model.unit(x), SHAPES[:1])
    assert_same(fused, stock, lambda model, x: model.norm(x), SHAPES[:1], together=False)


def test_a_returned_map_is_in_the_history_of_what_is_made_from_it():
    def use(model, x):
        features, score = model(x)
        return torch.autograd.grad(score.square().sum(), features, retain_graph=True)[0] + score

    assert_same(*pair(lambda self, x: (features := self.unit(x), self.second(features))), use, SHAPES[:1])


def test_many_gradients_at_once():
    fused, stock = pair(lambda self, x: self.second(self.unit(x)).mean((2, 3), keepdim=True))
    x, directions, found = images(2, 8, 3, 3), noise((3, 2, 8, 1, 1)), []
    for model in stock, fused:
        with cw.backend("triton"), cw.record() as calls:
            batched = torch.autograd.grad(model(x), [x, model.unit[0].weight], directions, is_grads_batched=True)
            found.append([batched, jacobian(model, x, vectorize=True), list(model.buffers())])
    assert_close(*found)
    assert backends(calls, "batch_norm", "forward") == {"triton"}


@pytest.mark.parametrize("before", [torch.contiguous_format, torch.channels_last])
def test_weights_change_layout_between_forward_and_backward(before):
    def use(model, x):
        out = model.to(memory_format=before)(x)
        model.to(memory_format=torch.channels_last if before is torch.contiguous_format else torch.contiguous_format)
        return out

    x, found = images(), []
    for model in pair(lambda self, x: self.second(self.unit(x))):
        with cw.backend("triton"):
            use(model, x).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    assert_close(*found)


def test_a_transpose_in_place():
    def forward(self, x):
        y = self.unit(x).clone()
        return self.second(y.transpose_(2, 3) * 2)

    assert_same(*pair(forward))


def test_momentum_as_a_tensor():
    fused, stock = pair(lambda self, x: self.unit(x))
    for momentum in 0.3, 0.6:
        fused.unit[1].momentum = stock.unit[1].momentum = torch.tensor(momentum)
        assert_same(fused, stock, shapes=SHAPES[:1])


def test_deleting_the_model_frees_its_weights_at_once():
    model = pair(lambda self, x: self.second(self.unit(x)))[0]
    with cw.backend("triton"):
        model(images()).sum().backward()
    gc.disable()
    try:
        weights = list(map(weakref.ref, model.parameters()))
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_forward_outlives_its_model():
    forward = cw.fuse(randomized(unit())).forward
    with cw.backend("triton"), cw.record() as calls:
        assert forward(images()).shape == SHAPES[0]
    assert backends(calls, "conv") == {"triton"}


def test_dropout_draws_stocks_mask():
    def use(model, x):
        torch.manual_seed(2)
        return model(x)

    assert_same(*pair(lambda self, x: self.second(nn.functional.dropout(self.unit(x), 0.5))), use, SHAPES[:1])


def test_an_input_changed_in_place_stops_a_second_derivative_and_not_a_first():
    model, z = cw.nn.ResNetUnit(8, 8, 1, fuse_add=True).to(DEVICE), feature_map(2, 8, 3, 3)
    with cw.backend("triton"):
        loss = model(feature_map(2, 8, 3, 3), z).square().sum()
    expected = torch.autograd.grad(loss, model.conv.weight, retain_graph=True)
    z.zero_()
    assert_close(torch.autograd.grad(loss, model.conv.weight, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, model.conv.weight, create_graph=True)
