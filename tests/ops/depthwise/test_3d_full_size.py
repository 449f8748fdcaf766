"""What only a GPU can show of the 3-D kernels: races, loads in assembly, grid limits and 64-bit addresses."""

import pytest
import torch

from convweld.bench.depthwise_3d import CASES, Case
from convweld.runtime import context
from tests.ops.depthwise.support import LAYOUTS_3D, compare, evaluate, operands, ours, stock
from tests.support.checks import assert_conforms, assert_repeats, errors, ran

pytestmark = pytest.mark.gpu

OTHERS = (
    Case((2, 64, 32, 32, 32), (5, 5, 5), stride=(2, 2, 2), dtype="float16"),
    Case((3, 54, 13, 27, 30), (3, 3, 3), dtype="float16"),
    Case((2, 33, 9, 19, 21), (3, 5, 3), stride=(1, 2, 1), dtype="float32"),
    Case((2, 16, 12, 20, 20), (9, 9, 9)),
)


@pytest.mark.parametrize("layout", LAYOUTS_3D)
@pytest.mark.parametrize("case", CASES + OTHERS, ids=lambda case: "-".join(map(str, case)).replace(" ", ""))
def test_right_and_the_same_bits_ten_times(case, layout):
    dtype = getattr(torch, case.dtype)
    tensors = operands(case.input, case.kernel, dtype, layout, bias=case in OTHERS)
    with context.backend("triton"), context.record() as calls:
        dy = torch.randn_like(ours(*tensors, **case.geometry))
        assert_repeats(lambda: evaluate(ours, tensors, dy, **case.geometry))
        found = evaluate(ours, tensors, dy, **case.geometry)
    assert ran(calls, "depthwise") == {("triton", "blocked")}
    wide = [tensor.contiguous().double() for tensor in tensors if tensor is not None]
    # In 16 bits the exact result is rounded once. In float32 the long sums collect several roundings.
    bound = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 0.51)
    for result, wanted in zip(found, evaluate(stock, wide, dy.contiguous(), **case.geometry), strict=True):
        assert max(errors(result, wanted)) < bound


@pytest.mark.parametrize("layout", LAYOUTS_3D)
@pytest.mark.parametrize("shape", [(70001, 2, 2, 3, 4), (1, 2, 65537, 2, 3), (1, 2, 2, 3, 65537)])
def test_long_axes(shape, layout):
    compare(operands(shape, (3, 3, 3), torch.bfloat16, layout), "triton", "blocked", padding=1)


@pytest.mark.full_size
@pytest.mark.parametrize("layout", LAYOUTS_3D)
@pytest.mark.parametrize(("stride", "family"), [(1, "blocked"), (3, "general")])
def test_more_than_2_to_the_31_elements(stride, family, layout):
    """Only the last volume, which lies past 2³¹, has a gradient, so stock PyTorch on it alone gives the answer."""
    x = torch.empty(8200, 64, 16, 16, 16, dtype=torch.float16, device="cuda", memory_format=LAYOUTS_3D[layout])
    _, weight, bias = operands((1, 64, 1, 1, 1), (3, 3, 3), torch.float16)
    geometry = {"stride": stride, "padding": 1}
    dy = torch.zeros_like(ours(x.normal_(), weight, bias, **geometry))
    dy[-1].normal_()
    with context.record() as calls:
        y, dx, dw, db = evaluate(ours, (x, weight, bias), dy, **geometry)
    assert x[:-1].numel() > 2**31 and calls[0].kernel == family
    usual, exact = (
        evaluate(stock, (x[-1:].to(to), weight.to(to), bias.to(to)), dy[-1:], **geometry)
        for to in (torch.float16, torch.float64)
    )
    for results in zip((y[-1:], dx[-1:], dw, db), usual, exact, strict=True):
        assert_conforms(*results)
    assert dx[:-1].amax() == dx[:-1].amin() == 0
