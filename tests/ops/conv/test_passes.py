"""Each pass of each back end against stock in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.batch_norm.reference import through_mask
from convweld.ops.conv.configs import streams
from convweld.ops.conv.passes import plan_passes
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.device import describe
from tests.support.checks import DEVICE, FLOATS, assert_conforms, assert_repeats
from tests.support.targets import DEVICES
from tests.support.training import feature_map


def problem_of(shape, filters, taps, stride, padding=None, dtype=torch.float32, device=None, **options):
    weight = torch.empty(filters, shape[1] // options.get("groups", 1), *taps, device="meta")
    padding = padding or tuple((size // 2, size // 2) for size in taps)
    device = device or describe(torch.device(DEVICE))
    return ConvProblem(
        device,
        dtype,
        shape,
        tuple(weight.shape),
        torch.float32,
        weight.stride(),
        stride,
        padding,
        moments=True,
        **options,
    )


def stock(problem, x, weight, dy, onto, dtype):
    x, weight = x.detach().to(dtype).requires_grad_(), weight.detach().to(problem.dtype).to(dtype).requires_grad_()
    padded = F.pad(x, (*problem.padding[1], *problem.padding[0]))
    y = F.conv2d(padded, weight, None, problem.stride, 0, problem.dilation, problem.groups)
    dx, dw = torch.autograd.grad(y, (x, weight), dy.to(dtype))
    return y, dx if onto is None else dx + onto.to(dtype), dw.to(torch.promote_types(dtype, torch.float32))


def check(problem, backend="triton", served_by=None, repeats=False):
    x, dy = (feature_map(*shape, dtype=problem.dtype) for shape in (problem.input, problem.output))
    weight = torch.randn(problem.weight, device=DEVICE) * 0.2 + 0.01
    onto = feature_map(*problem.input, dtype=problem.dtype) if problem.accumulates else None
    passes = plan_passes(problem, backend)
    assert {stage.call.backend for stage in passes[1:]} == {served_by or backend}

    def run():
        packed_x, packed_weight = passes.prepare(x, weight)
        y, moments = passes.forward.run(packed_x, packed_weight)
        dx = passes.data_gradient.run(
            dy, packed_weight, onto.clone() if problem.accumulates and problem.overwrites else onto
        )
        return [y, dx, passes.weight_gradient.run(packed_x, dy), *([] if moments is None else [moments])]

    found = run()
    expected, exact = (stock(problem, x, weight, dy, onto, dtype) for dtype in (problem.dtype, torch.float64))
    for name, *results in zip(("y", "dx", "dw"), found, expected, exact, strict=False):
        assert_conforms(*results, name, problem.dtype)
    if passes.forward.call.backend == "triton":
        counts, means, m2s = found[3].double().unbind(1)
        mean = (counts * means).sum(0) / counts.sum(0)
        variance = (m2s + counts * (means - mean).square()).sum(0) / counts.sum(0)
        exact_variance, exact_mean = torch.var_mean(found[0].double(), (0, 2, 3), correction=0)
        torch.testing.assert_close((mean, variance), (exact_mean, exact_variance), rtol=1e-5, atol=1e-5)
    if repeats:
        assert_repeats(run)


SHAPES = {
    "several tiles each way": ((5, 136, 9, 8), 136, (1, 1), (1, 1)),
    "33 channels": ((2, 33, 11, 10), 7, (3, 3), (1, 1)),
    "strided, odd sides": ((2, 16, 9, 7), 24, (3, 3), (2, 2)),
    "strided 1×1": ((2, 24, 8, 7), 16, (1, 1), (2, 2)),
    "stem": ((2, 3, 18, 17), 16, (7, 7), (2, 2)),
    "grey stem at stride 1": ((2, 1, 8, 9), 8, (3, 3), (1, 1)),
    "patches": ((2, 3, 9, 9), 8, (4, 4), (4, 4), ((0, 0), (0, 0))),
    "rectangular": ((2, 8, 6, 9), 8, (1, 5), (1, 3)),
    "uneven padding": ((2, 8, 8, 8), 8, (3, 2), (2, 1), ((0, 1), (0, 1))),
    "more padding than taps": ((2, 8, 3, 1), 1, (1, 1), (2, 2), ((2, 2), (1, 1))),
}


@pytest.mark.parametrize("backend", ["triton", "vendor", "reference"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(shape, backend):
    check(problem_of(*SHAPES[shape]), backend)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize(
    "shape", ["several tiles each way", "33 channels", "strided, odd sides", "stem", "grey stem at stride 1"]
)
def test_half_precision(shape, dtype):
    check(problem_of(*SHAPES[shape], dtype=dtype))


@pytest.mark.parametrize(("channels", "filters"), [(8, 8), (16, 96), (144, 24), (64, 256), (256, 56)])
@pytest.mark.parametrize("accumulates", [False, True])
def test_streamed(channels, filters, accumulates):
    problem = problem_of((3, channels, 19, 11), filters, (1, 1), (1, 1), dtype=torch.bfloat16, accumulates=accumulates)
    if not streams(problem, "forward"):
        pytest.skip("needs Hopper")
    assert [stage.call.kernel for stage in plan_passes(problem, "triton")[1:3]] == [
        "pointwise_forward",
        "pointwise_data_gradient",
    ]
    check(problem)


@pytest.mark.parametrize("shape", ["several tiles each way", "strided, odd sides", "33 channels"])
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_the_data_gradient_applies_a_mask(shape, dtype):
    problem = problem_of(*SHAPES[shape], dtype=dtype, accumulates=True, overwrites=False)
    passes, (batch, channels, height, width) = plan_passes(problem, "triton"), problem.input
    x, dy = (feature_map(*sizes, dtype=dtype) for sizes in (problem.input, problem.output))
    w = passes.prepare(x, torch.randn(problem.weight, device=DEVICE))[1]
    mask = torch.randint(256, (batch * height * width, -(-channels // 32) * 4), dtype=torch.uint8, device=DEVICE)
    expected = through_mask(passes.data_gradient.run(dy, w, x), mask, Activation("relu"))
    torch.testing.assert_close(passes.data_gradient.run(dy, w, x, mask), expected)


@pytest.mark.parametrize("overwrites", [True, False])
@pytest.mark.parametrize("backend", ["triton", "vendor"])
@pytest.mark.parametrize("shape", ["strided 1×1", "strided, odd sides"])
def test_the_data_gradient_accumulates(shape, backend, overwrites):
    check(problem_of(*SHAPES[shape], accumulates=True, overwrites=overwrites), backend)


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": (2, 2)}])
def test_other_convolutions_go_to_pytorch(options):
    problem = problem_of(*SHAPES["strided, odd sides"], **options)
    check(problem, served_by="vendor" if DEVICE == "cuda" else "reference")
    assert plan_passes(replace(problem, device=DEVICES["sm_90"]), None).forward.call.reason.endswith("ed convolution")


def test_the_vendor_can_be_turned_off(monkeypatch):
    grouped = problem_of((256, 64, 56, 56), 64, (3, 3), (1, 1), device=DEVICES["sm_90"], groups=2)
    plain = problem_of((256, 64, 56, 56), 64, (3, 3), (1, 1), device=DEVICES["sm_90"])

    def chosen():
        return [{stage.call.backend for stage in plan_passes(problem, None)[1:]} for problem in (grouped, plain)]

    assert chosen() == [{"vendor"}, {"vendor"}]
    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", "depthwise, conv")
    assert chosen() == [{"reference"}, {"triton"}]


# Channels, input side, filters, kernel, stride.
RESNET50 = [
    (3, 224, 64, 7, 2), (64, 56, 64, 1, 1), (64, 56, 64, 3, 1), (64, 56, 256, 1, 1), (256, 56, 64, 1, 1),
    (256, 56, 128, 1, 1), (128, 56, 128, 3, 2), (256, 56, 512, 1, 2), (128, 28, 512, 1, 1), (512, 28, 128, 1, 1),
    (128, 28, 128, 3, 1), (512, 28, 256, 1, 1), (256, 28, 256, 3, 2), (512, 28, 1024, 1, 2), (256, 14, 1024, 1, 1),
    (1024, 14, 256, 1, 1), (256, 14, 256, 3, 1), (1024, 14, 512, 1, 1), (512, 14, 512, 3, 2), (1024, 14, 2048, 1, 2),
    (512, 7, 2048, 1, 1), (2048, 7, 512, 1, 1), (512, 7, 512, 3, 1),
]  # fmt: skip


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("channels", "side", "filters", "kernel", "stride"), RESNET50)
def test_resnet50_at_full_size_is_right_and_repeats(channels, side, filters, kernel, stride):
    shape, accumulates = (256, channels, side, side), kernel == 1 and (channels > filters or stride == 2)
    check(
        problem_of(shape, filters, (kernel,) * 2, (stride,) * 2, dtype=torch.bfloat16, accumulates=accumulates),
        repeats=True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["several tiles each way", "stem"])
def test_tf32_is_as_accurate_as_rounded_operands_allow(shape):
    problem = problem_of(*SHAPES[shape], tf32=True)
    x, weight = feature_map(*problem.input), torch.rand(problem.weight, device=DEVICE)
    passes = plan_passes(problem, "triton")
    y = passes.forward.run(*passes.prepare(x, weight))[0]
    exact = F.conv2d(x.double(), weight.double(), None, problem.stride, [pair[0] for pair in problem.padding])
    assert 1e-6 < (y - exact).norm() / exact.norm() < 3e-4  # truncated operands would give 7e-4
