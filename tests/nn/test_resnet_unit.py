import itertools

import pytest
import torch
from torch import nn

import convweld as cw
from tests.support.checks import DEVICE, FLOATS, backends, ran
from tests.support.training import ACTIVATIONS, assert_step_conforms, feature_map, randomized

VARIANTS = ["plain", "add", "shortcut"]


def unit_and_inputs(variant, kernel=3, stride=1, channels=(16, 24), dtype=torch.float32, size=(9, 7), **options):
    if variant == "shortcut":
        options |= {"has_shortcut": True, "shortcut_channels": 8, "shortcut_stride": stride}
    unit = cw.nn.ResNetUnit(*channels, kernel, stride, fuse_add=variant == "add", **options)
    inputs = [feature_map(3, channels[0], *size, dtype=dtype)]
    if variant == "add":
        inputs.append(feature_map(3, channels[1], *(-(-side // stride) for side in size), dtype=dtype))
    if variant == "shortcut":
        inputs.append(feature_map(3, 8, *size, dtype=dtype))
    return randomized(unit).to(dtype), *inputs


def check(unit, *inputs, **options):
    calls = assert_step_conforms(unit, *inputs, fuse=False, **options)
    assert backends(calls, "conv") == backends(calls, "batch_norm") == {"triton"}
    return calls


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_kernels_and_strides(kernel, stride, dtype):
    calls = check(*unit_and_inputs("shortcut", kernel, stride, dtype=dtype, act="silu"))
    # The shortcut is 1×1 at the same stride.
    streams = stride == 1 and dtype.itemsize == 2 and (DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0))
    families = ["pointwise"] * streams + ["conv"] * (kernel > 1 or not streams)
    expected = {f"{family}_{stage}" for family in families for stage in ("forward", "data_gradient")}
    assert {kernel for _, kernel in ran(calls, "conv")} == expected | {"conv_weight_gradient"}
    assert [call.op for call in calls if call.direction == "forward"] == ["conv", "batch_norm"] * 2


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations(act, variant):
    unit, *inputs = unit_and_inputs(variant, 1, act=act)
    unit.bn.weight.data *= 3  # to reach ReLU6's and Hardswish's upper pieces
    check(unit, *inputs)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("differentiate", [True, False])
def test_frozen_statistics(variant, differentiate):
    unit, *inputs = unit_and_inputs(variant)
    calls = check(unit.eval(), *inputs, differentiate=differentiate)
    assert ran(calls, "batch_norm", "forward") == {("triton", "norm_apply" if differentiate else "conv_forward")}


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_mode_without_gradients(variant):
    check(*unit_and_inputs(variant, 1), differentiate=False)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_float32_inputs(variant, dtype):
    check(*unit_and_inputs(variant, act="gelu"), autocast=dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"momentum": 0.7, "eps": 0.3}]
)
def test_norm_options(options, training):
    unit, x = unit_and_inputs("plain", 1)
    unit.bn = randomized(nn.BatchNorm2d(24, **options))
    unit.bn(feature_map(2, 24, 3, 3))
    check(unit.train(training), x)


@pytest.mark.parametrize("backend", ["vendor", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_back_ends(variant, backend):
    calls = assert_step_conforms(*unit_and_inputs(variant, stride=2), backend=backend, fuse=False)
    assert backends(calls, "conv", "forward") == backends(calls, "conv", "backward") == {backend}


@pytest.mark.parametrize("shape", [(3, 8, 5, 4), (3, 8, 5, 1), (3, 1, 5, 4)])
def test_every_mix_of_layouts(shape):
    unit = randomized(cw.nn.ResNetUnit(shape[1], shape[1], 1, fuse_add=True))
    tensors = [feature_map(*shape) for _ in range(3)]
    results = []
    for layouts in itertools.product([torch.contiguous_format, torch.channels_last], repeat=3):
        x, z, gradient = (tensor.clone(memory_format=layout) for tensor, layout in zip(tensors, layouts, strict=True))
        with cw.backend("triton"):
            out = unit(x.requires_grad_(), z.requires_grad_())
        assert out.is_contiguous(memory_format=layouts[0])
        results.append([out, *torch.autograd.grad(out, [x, z, *unit.parameters()], gradient)])
        assert torch.equal(gradient, tensors[2])
    torch.testing.assert_close(results[1:], results[:1] * 7, rtol=0, atol=0)


def test_views_and_misaligned_storage_after_an_aligned_call():
    unit, x, z = unit_and_inputs("add", 1)

    def shifted(tensor):
        storage = torch.empty(tensor.numel() + 1, device=DEVICE)
        return storage[1:].as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())

    def run(x, z):
        with cw.backend("triton"):
            out = unit(x.requires_grad_(), z.requires_grad_())
        return [out, *torch.autograd.grad(out.sum(), [x, z, *unit.parameters()])]

    expected = run(x, z)
    for tensor in [*unit.parameters(), unit.bn.running_mean, unit.bn.running_var]:
        tensor.data = shifted(tensor)
    torch.testing.assert_close(run(shifted(x), shifted(z)), expected, rtol=0, atol=0)
    sliced = [tensor.detach().repeat_interleave(2, 3)[..., ::2] for tensor in (x, z)]
    torch.testing.assert_close(run(*sliced), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(16, 8, 1, 1), (8, 1, 3, 3), (8, 8, 3, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_gradient_has_its_weights_strides(shape, layout):
    unit = cw.nn.ResNetUnit(shape[1], shape[0], shape[2]).to(DEVICE, memory_format=layout)
    with cw.backend("triton"):
        out = unit(feature_map(2, shape[1], 4, 4))
    assert torch.autograd.grad(out.square().sum(), unit.conv.weight)[0].stride() == unit.conv.weight.stride()


def test_gradients_that_nobody_needs_are_skipped():
    unit, x = unit_and_inputs("plain", 1)
    with cw.backend("triton"), cw.record() as calls:
        unit(x).sum().backward()
        unit.conv.requires_grad_(False)
        unit(x.requires_grad_()).sum().backward()
    backward = [call.kernel for call in calls if (call.op, call.direction) == ("conv", "backward")]
    assert backward == ["conv_weight_gradient", "conv_data_gradient"]


def test_an_empty_batch_runs_as_stock():
    unit = cw.nn.ResNetUnit(8, 4, 3).to(DEVICE)
    with cw.backend("triton"), cw.record() as calls:
        out = unit(feature_map(0, 8, 5, 5))
    out.sum().backward()
    assert out.shape == (0, 4, 5, 5) and unit.bn.running_var.eq(1).all()
    assert calls[0].reason == "the batch is empty"


def test_a_hooked_child_runs_as_a_module():
    unit, x = unit_and_inputs("plain")
    seen = []
    unit.conv.register_forward_hook(lambda module, inputs, output: seen.append(output))
    unit(x)
    assert len(seen) == 1 and torch.equal(seen[0], nn.functional.conv2d(x, unit.conv.weight, padding=1))


BAD_INPUTS = {
    "x: expected 16 channels": lambda x, z: (x[:, :5], z),
    "x: expected a 4D": lambda x, z: (x[0], z),
    "x: expected a 4D floating": lambda x, z: (x.long(), z),
    "x: expected a tensor, got list": lambda x, z: ([x], z),
    "x: expected dtype torch.float32": lambda x, z: (x.half(), z),
    "x: expected a tensor on": lambda x, z: (x.to("meta"), z),
    "z: expected a tensor, since": lambda x, z: (x, None),
    "z: expected it to give the output's shape": lambda x, z: (x, z[:1]),
    "z: expected 8 channels": lambda x, z: (x, z[:, :3]),
    "z: expected dtype": lambda x, z: (x, z.double()),
    "z: expected a tensor on": lambda x, z: (x, z.to("meta")),
    "more than 1 value per channel": lambda x, z: (x[:1, :, :1, :1], z[:1, :, :1, :1]),
}


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_raises_and_changes_nothing(message, backend):
    unit, x, z = unit_and_inputs("shortcut")
    before = [buffer.clone() for buffer in unit.buffers()]
    with cw.backend(backend), cw.record() as calls, pytest.raises(ValueError, match=message):
        unit(*BAD_INPUTS[message](x, z))
    assert not calls and all(map(torch.equal, before, unit.buffers()))


@pytest.mark.parametrize(
    "options",
    [{"in_channels": 0}, {"kernel_size": 1.5}, {"stride": -1}, {"act": "tanh"}, {"eps": -1}, {"momentum": 2},
     {"shortcut_channels": 4}],
)  # fmt: skip
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cw.nn.ResNetUnit(**{"in_channels": 4, "out_channels": 4, "kernel_size": 1} | options)
