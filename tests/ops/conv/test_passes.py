"""Each pass of each back end against stock in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from convweld.ops.conv import vendor
from convweld.ops.conv.configs import streams
from tests.ops.conv.support import check, problem_of
from tests.support.checks import DEVICE, FLOATS
from tests.support.passes import plan_passes
from tests.support.targets import DEVICES
from tests.support.training import feature_map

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
    bits = mask[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=DEVICE) & 1
    flat = bits.reshape(batch, height, width, -1)[..., :channels].permute(0, 3, 1, 2).bool()
    masking = plan_passes(replace(problem, masked=True), "triton").data_gradient
    torch.testing.assert_close(masking.run(dy, w, x, mask), passes.data_gradient.run(dy, w, x).masked_fill(flat, 0))


@pytest.mark.parametrize("overwrites", [True, False])
@pytest.mark.parametrize("backend", ["triton", "vendor"])
@pytest.mark.parametrize("shape", ["strided 1×1", "strided, odd sides"])
def test_the_data_gradient_accumulates(shape, backend, overwrites):
    check(problem_of(*SHAPES[shape], accumulates=True, overwrites=overwrites), backend)


@pytest.mark.parametrize("adds", [{}, {"accumulates": True}, {"accumulates": True, "overwrites": False}], ids=str)
@pytest.mark.parametrize(("dtype", "unused"), [(torch.bfloat16, "_Convolutions"), (torch.float16, "_Products")])
@pytest.mark.parametrize("weight_dtype", [torch.float32, None])
def test_the_vendor_takes_a_1x1_layer_as_a_product_only_in_bfloat16(monkeypatch, weight_dtype, dtype, unused, adds):
    monkeypatch.delattr(vendor, unused)
    problem = problem_of((3, 24, 5, 4), 40, (1, 1), (1, 1), None, dtype, **adds)
    check(replace(problem, weight_dtype=weight_dtype or dtype), "vendor")


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        ({}, "vendor"),
        ({"accumulates": True}, "vendor"),
        ({"accumulates": True, "overwrites": False}, "triton"),
        ({"masked": True}, "triton"),
        ({"input": (64, 336, 14, 14)}, "triton"),
    ],
)
def test_the_vendor_takes_large_and_wide_1x1_layers(change, backend):
    problem = problem_of((256, 336, 14, 14), 336, (1, 1), (1, 1), None, torch.bfloat16, DEVICES["sm_90"])
    assert plan_passes(replace(problem, **change), None).data_gradient.call.backend == backend


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": (2, 2)}])
def test_other_convolutions_go_to_pytorch(options):
    problem = problem_of(*SHAPES["strided, odd sides"], **options)
    check(problem, served_by=["vendor" if DEVICE == "cuda" else "reference"])
    assert "ed convolution" in plan_passes(replace(problem, device=DEVICES["sm_90"]), None).forward.call.reason


@pytest.mark.parametrize(
    ("change", "backend"),
    [({}, "vendor"), ({"replayed": False}, "triton"), ({"input": (8, 256, 14, 14)}, "triton")],
)
def test_in_a_cuda_graph_the_vendor_takes_smaller_windows(change, backend):
    problem = problem_of((32, 256, 14, 14), 256, (3, 3), (1, 1), None, torch.bfloat16, DEVICES["sm_90"], replayed=True)
    assert {stage.call.backend for stage in plan_passes(replace(problem, **change), None)[1:]} == {backend}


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
@pytest.mark.parametrize(
    ("channels", "side", "filters", "kernel", "stride"), [(1024, 14, 256, 1, 1), (256, 56, 512, 1, 2), RESNET50[-1]]
)
def test_at_a_small_batch_it_is_right_and_repeats(channels, side, filters, kernel, stride):
    shape = (32, channels, side, side)
    check(problem_of(shape, filters, (kernel,) * 2, (stride,) * 2, dtype=torch.bfloat16), repeats=True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["several tiles each way", "stem"])
def test_tf32_is_as_accurate_as_rounded_operands_allow(shape):
    problem = problem_of(*SHAPES[shape], tf32=True)
    x, weight = feature_map(*problem.input), torch.rand(problem.weight, device=DEVICE)
    passes = plan_passes(problem, "triton")
    y = passes.forward.run(*passes.prepare(x, weight))[0]
    exact = F.conv2d(x.double(), weight.double(), None, problem.stride, [pair[0] for pair in problem.padding])
    assert 1e-6 < (y - exact).norm() / exact.norm() < 3e-4  # truncated operands would give 7e-4
