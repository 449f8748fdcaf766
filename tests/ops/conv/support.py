"""A convolution's three passes, against stock in float64."""

import torch
import torch.nn.functional as F

from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.device import describe
from tests.support.checks import DEVICE, assert_conforms, assert_repeats
from tests.support.passes import plan_passes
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
        **{"dilation": (1,) * len(taps), **options},
    )


def stock(problem, x, weight, dy, onto, dtype):
    x, weight = x.detach().to(dtype).requires_grad_(), weight.detach().to(problem.dtype).to(dtype).requires_grad_()
    padded = F.pad(x, [amount for pair in reversed(problem.padding) for amount in pair])
    y = getattr(F, f"conv{x.dim() - 2}d")(padded, weight, None, problem.stride, 0, problem.dilation, problem.groups)
    dx, dw = torch.autograd.grad(y, (x, weight), dy.to(dtype))
    return y, dx if onto is None else dx + onto.to(dtype), dw.to(torch.promote_types(dtype, torch.float32))


def assert_moments_of(y, moments, segments=1):
    counts, means, m2s = moments.double().unflatten(0, (segments, -1)).unbind(2)
    mean = (counts * means).sum(1) / counts.sum(1)
    variance = (m2s + counts * (means - mean[:, None]).square()).sum(1) / counts.sum(1)
    exact_variance, exact_mean = torch.var_mean(
        y.double().flatten(2).unflatten(0, (segments, -1)), (1, 3), correction=0
    )
    torch.testing.assert_close((mean, variance), (exact_mean, exact_variance), rtol=1e-5, atol=1e-5)


def check(problem, backend="triton", served_by=(), repeats=False):
    x, dy = (feature_map(*shape, dtype=problem.dtype) for shape in (problem.input, problem.output))
    weight = torch.randn(problem.weight, device=DEVICE) * 0.2 + 0.01
    onto = feature_map(*problem.input, dtype=problem.dtype) if problem.accumulates else None
    passes = plan_passes(problem, backend)
    assert {stage.call.backend for stage in passes[1:]} == set(served_by or [backend])

    def run():
        packed_x, packed_weight = passes.prepare(x, weight)
        y, moments = passes.forward.run(packed_x, packed_weight)
        dx = passes.data_gradient.run(
            dy, packed_weight, onto.clone() if problem.accumulates and problem.overwrites else onto
        )
        return [y, dx, passes.weight_gradient.run(packed_x, dy), *([] if moments is None else [moments])]

    found = run()
    expected, exact = (stock(problem, x, weight, dy, onto, dtype) for dtype in (problem.dtype, torch.float64))
    expected = (*expected[:2], expected[2].to(problem.weight_dtype))
    for name, *results in zip(("y", "dx", "dw"), found, expected, exact, strict=False):
        assert_conforms(*results, name, problem.dtype)
    if passes.forward.call.backend == "triton":
        assert_moments_of(found[0], found[3], problem.segments)
    if repeats:
        assert_repeats(run)
