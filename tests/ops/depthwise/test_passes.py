"""Depthwise as the convolution of a unit, and the policy that chooses its back end."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convweld.ops.conv.problem import ConvProblem
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.passes import before_a_norm
from convweld.ops.elementwise.activations import Activation
from convweld.runtime import context
from convweld.runtime.device import describe
from convweld.runtime.precompile import planning_for
from convweld.runtime.registry import registry
from tests.ops.depthwise.support import LAYOUTS, evaluate, merged, operands, ours, stock, unit_passes
from tests.support.checks import DEVICE, assert_conforms, backends
from tests.support.passes import plan_passes
from tests.support.targets import DEVICES
from tests.support.training import feature_map


@pytest.mark.parametrize(
    ("backend", "taps", "multiplier", "kernel"),
    [
        ("triton", 3, 1, "sliding"),
        ("triton", 3, 2, "general"),
        ("triton", 9, 1, "banded"),
        ("vendor", 3, 1, "library"),
        ("reference", 3, 1, "native"),
    ],
)
def test_passes_with_a_float32_weight_and_a_gradient_to_add(backend, taps, multiplier, kernel):
    x, weight, _ = operands((2, 2, 5, 6), (taps, taps), torch.bfloat16, multiplier=multiplier)
    geometry = {"stride": (2, 1), "padding": ((taps // 2, taps // 2), (taps // 2 - 1, taps // 2))}
    wide = weight.float().transpose(2, 3).contiguous().transpose(2, 3)
    passes = unit_passes(x, wide, backend, accumulates=True, **geometry)
    maps, w = passes.prepare(x.float(), wide)
    y, _ = passes.forward.run(maps, w)
    dy, onto = torch.randn_like(y), torch.randn_like(maps)
    kept = onto.clone()
    dx, dw = passes.data_gradient.run(dy, w, onto), passes.weight_gradient.run(maps, dy)[0]

    usual, exact = (evaluate(stock, (x.to(to), weight.to(to)), dy, **geometry) for to in (x.dtype, torch.float64))
    assert_conforms(y, usual[0], exact[0], "y")
    assert_conforms(dx, usual[1] + onto, exact[1] + onto, "dx")
    assert_conforms(dw, usual[2].float(), exact[2], "dw", dtype=torch.bfloat16)
    assert torch.equal(onto, kept) and dw.stride() == wide.stride()
    assert all(result.is_contiguous(memory_format=torch.channels_last) for result in (y, dx))
    assert {(stage.call.op, stage.call.backend, stage.call.kernel) for stage in passes[1:4]} == {
        ("depthwise", backend, kernel)
    }


@pytest.mark.parametrize(
    ("shape", "dtype", "offset", "geometry"),
    [
        ((3, 6, 5, 11), torch.bfloat16, 0, {"padding": ((1, 1), (1, 1))}),
        ((1, 4, 27, 5), torch.float32, 1e4, {"stride": (2, 2)}),
        ((5, 34, 7, 7), torch.float16, 300, {"dilation": (2, 2)}),
    ],
)
def test_moments_describe_the_rounded_output(shape, dtype, offset, geometry):
    x, weight, _ = operands(shape, (3, 3), dtype)
    passes = unit_passes(x, weight, "triton", moments=True, **geometry)
    y, moments = passes.forward.run(*passes.prepare(x + offset, weight))
    count, mean, variance = merged(moments)
    assert count.eq(y.numel() // y.shape[1]).all()
    torch.testing.assert_close(mean, y.double().mean((0, 2, 3)), rtol=1e-6, atol=1e-6)
    # A part's mean is a float32, which at 1e4 resolves a thousandth of this data's deviation.
    torch.testing.assert_close(variance, y.double().var((0, 2, 3), correction=0), rtol=1e-5 + offset * 1e-7, atol=0)


@pytest.mark.parametrize("before", ["none", "relu6"])
@pytest.mark.parametrize(
    ("shape", "stride", "padding"),
    [
        ((3, 34, 5, 16), 1, ((1, 1), (1, 1))),
        ((1, 2, 41, 7), 1, ((0, 0), (2, 2))),
        ((2, 66, 1, 1), 1, ((1, 1), (1, 1))),
        ((3, 6, 9, 10), 2, ((1, 1), (1, 1))),
        ((1, 4, 44, 4), 2, ((0, 1), (0, 1))),
        ((2, 2, 6, 3), 2, ((0, 0), (3, 3))),
    ],
)
def test_both_gradients_from_one_kernel(shape, stride, padding, before):
    x, weight, _ = operands(shape, (3, 3), torch.bfloat16, "channels_last")
    x, geometry = (3 * x).clamp(0, 6), {"stride": (stride, stride), "padding": padding}
    described = (tuple(x.shape), tuple(weight.shape), weight.dtype, weight.stride())
    problem = ConvProblem(describe(x.device), x.dtype, *described, groups=shape[1], **geometry)
    joined = replace(before_a_norm(problem), before=Activation(before))
    plan = registry.plan("depthwise", "gradients", joined, "triton", strict=True).run
    assert plan.kernel == "sliding_gradients"
    dy, w = feature_map(*problem.output, dtype=x.dtype), plan_passes(problem, "triton").prepare(x, weight)[1]
    dx, dw = plan(x, dy, w)
    usual, exact = (evaluate(stock, (x.to(to), weight.to(to)), dy, **geometry) for to in (x.dtype, torch.float64))
    passed = (x > 0) & (x < 6) if before == "relu6" else 1
    assert_conforms(dx, usual[1] * passed, exact[1] * passed, "dx")
    assert_conforms(dw, usual[2], exact[2], "dw")


def test_moments_come_in_few_parts():
    problem = ConvProblem(
        DEVICES["sm_90"], torch.bfloat16, (4096, 32, 112, 112), (32, 1, 3, 3), torch.float32, (9, 9, 3, 1),
        groups=32, moments=True,
    )  # fmt: skip
    with planning_for(problem.device):
        passes = plan_passes(problem, None)
        tensors = (torch.empty(shape, device="meta") for shape in (problem.input, problem.weight))
        _, moments = passes.forward.run(*passes.prepare(*tensors))
    assert 100 < len(moments) <= configs.MOST_PARTS


def chosen(arch, axes, backend=None, dtype=torch.float16):
    """What runs forward and backward on a GPU that need not be here."""
    x, weight = (torch.empty(*lead, *[3] * axes, dtype=dtype, device="meta") for lead in ((2, 8), (8, 1)))
    with planning_for(DEVICES[arch]), context.backend(backend), context.record() as calls:
        evaluate(ours, (x, weight), torch.empty(2, 8, *[1] * axes, device="meta"))
    assert [call.direction for call in calls] == ["forward", "backward", "backward"]
    return calls


@pytest.mark.parametrize("axes", [1, 2])
def test_rocm_defaults_to_the_vendor_unless_told_otherwise(axes, monkeypatch):
    assert backends(chosen("sm_90", axes), "depthwise") == {"triton"}
    assert {(call.backend, "ROCm" in call.reason) for call in chosen("gfx942", axes)} == {("vendor", True)}
    assert backends(chosen("gfx942", axes, "triton"), "depthwise") == {"triton"}
    for setting, expected in (("depthwise", "triton"), ("all", "triton"), ("conv", "vendor")):
        monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", setting)
        assert backends(chosen("gfx942", axes), "depthwise") == {expected}


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("disabled", [False, True])
def test_without_the_vendor_other_dtypes_keep_out_of_cudnn_both_ways(axes, disabled, monkeypatch):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if "convolution" in str(operator):
                seen.append(torch.backends.cudnn.enabled)
            return operator(*arguments, **(keywords or {}))

    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", "depthwise" if disabled else "")
    with Watch():
        calls = chosen("sm_90", axes, dtype=torch.float64)
    assert backends(calls, "depthwise") == {"reference" if disabled else "vendor"}
    assert seen == [not disabled] * 3 and torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("shape", "taps", "dtype", "layout", "backend"),
    [
        ((4, 960, 32, 32), 5, torch.float16, "nchw", "vendor"),
        ((256, 192, 10, 10), 5, torch.float16, "nchw", "vendor"),
        ((256, 192, 20, 20), 3, torch.float16, "nchw", "vendor"),
        ((256, 192, 20, 20), 5, torch.float16, "nchw", "triton"),
        ((32, 960, 32, 32), 5, torch.float16, "nchw", "triton"),
        ((4, 16, 32, 32), 5, torch.float16, "nchw", "triton"),
        ((4, 960, 32, 32), 7, torch.float16, "nchw", "triton"),
        ((4, 960, 32, 32), 5, torch.bfloat16, "nchw", "triton"),
        ((4, 960, 32, 32), 5, torch.float16, "channels_last", "triton"),
    ],
)
def test_small_float16_maps_in_nchw_go_to_the_vendor(shape, taps, dtype, layout, backend):
    with planning_for(DEVICES["sm_90"]), context.record() as calls:
        x = torch.empty(shape, dtype=dtype, device="meta", memory_format=LAYOUTS[layout])
        evaluate(ours, (x, x.new_empty(shape[1], 1, taps, taps)), x, padding=taps // 2)
    assert len(calls) == 3 and backends(calls, "depthwise") == {backend}


def test_the_automatic_choice_here():
    with context.record() as calls:
        ours(*operands((2, 4, 5, 5), (3, 3)))
    expected = {"cuda": "triton", "hip": "vendor", "cpu": "reference"}[describe(torch.device(DEVICE)).kind]
    assert backends(calls, "depthwise") == {expected}


def test_changing_image_sizes_need_few_compilations():
    with planning_for(DEVICES["sm_90"]) as listing:
        weight = torch.empty(96, 1, 3, 3, dtype=torch.float16, device="meta")
        for index in range(60):
            shape = (1 + index % 4, 96, 50 + 3 * index, 240 - 2 * index)
            x = torch.empty(shape, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
            evaluate(ours, (x, weight), x, padding=1)
    variants = {
        (launch.kernel, *(value for name, value in launch.arguments.items() if name.isupper()))
        for launch, _ in listing.launches
    }
    assert len(listing.launches) == 240 and len(variants) <= 5
