"""What only a GPU can show: races, grid limits, 64-bit addresses, streams and graphs."""

import pytest
import torch

from convweld.bench.depthwise import CASES
from convweld.runtime import context
from tests.ops.depthwise.support import LAYOUTS, compare, evaluate, merged, operands, ours, stock, unit_passes
from tests.support.checks import assert_conforms, assert_repeats, backends, errors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_right_and_the_same_bits_ten_times(case, layout):
    shape, dtype = (case.batch, case.channels, case.side, case.side), getattr(torch, case.dtype)
    tensors = operands(shape, (case.kernel,) * 2, dtype, layout, case.multiplier, bias=False)
    dy = torch.randn_like(ours(*tensors, **case.geometry))
    with context.backend("triton"):
        assert_repeats(lambda: evaluate(ours, tensors, dy, **case.geometry))
        found = evaluate(ours, tensors, dy, **case.geometry)
    exact = evaluate(stock, [tensor.contiguous().double() for tensor in tensors[:2]], dy, **case.geometry)
    # In 16 bits the exact result is rounded once. In float32 the long sums collect several roundings.
    bound = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 0.51)
    for result, wanted in zip(found, exact, strict=True):
        assert max(errors(result, wanted)) < bound


@pytest.mark.parametrize(
    ("channels", "side", "taps", "stride"),
    [(32, 112, 3, 1), (144, 56, 3, 2), (960, 7, 3, 1), (144, 56, 5, 2), (480, 14, 5, 1), (1152, 7, 5, 1)],
)
def test_moments_are_right_and_repeat(channels, side, taps, stride):
    x, weight, _ = operands((256, channels, side, side), (taps, taps), torch.bfloat16, "channels_last")
    geometry = {"stride": (stride, stride), "padding": ((taps // 2, taps // 2),) * 2}
    passes = unit_passes(x, weight.float(), "triton", moments=True, **geometry)
    maps, w = passes.prepare(x, weight.float())
    assert_repeats(lambda: passes.forward.run(maps, w))
    y, moments = passes.forward.run(maps, w)
    assert_conforms(y, stock(x, weight, **geometry), stock(x.float(), weight.float(), **geometry))
    count, mean, variance = merged(moments)
    assert count.eq(y.numel() // channels).all()
    torch.testing.assert_close(mean, y.double().mean((0, 2, 3)), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(variance, y.double().var((0, 2, 3), correction=0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "taps"),
    [((2, 33, 96, 96), 3), ((2, 65536, 4, 4), 3), ((70001, 2, 4, 4), 3), ((70001, 2, 4, 4), 9), ((1, 2, 3, 65537), 9)],
)
def test_awkward_and_many(shape, taps, layout):
    compare(operands(shape, (taps, taps), torch.bfloat16, layout), padding="same", stride=1 + (shape[0] > 9))


@pytest.mark.full_size
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("taps", "stride", "family"), [(3, 1, "sliding"), (9, 1, "banded"), (3, 3, "general")])
def test_more_than_2_to_the_31_elements(taps, stride, family, layout):
    """Only the last image, which lies past 2³¹, has a gradient, so stock PyTorch on it alone gives the answer."""
    x = torch.empty(8200, 64, 64, 64, dtype=torch.float16, device="cuda", memory_format=LAYOUTS[layout]).normal_()
    _, weight, bias = operands((1, 64, 1, 1), (taps, taps), torch.float16)
    geometry = {"stride": stride, "padding": taps // 2}
    dy = torch.zeros_like(ours(x, weight, bias, **geometry))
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


@pytest.mark.full_size
def test_one_signal_longer_than_2_to_the_31():
    x = torch.randn(1, 1, 2**31 + 1000, dtype=torch.float16, device="cuda")
    weight, geometry = operands((1, 1, 1), (3,), torch.float16)[1], {"padding": ((2, 0),)}
    dy = torch.zeros_like(x)
    dy[..., -500:].normal_()
    y, dx, dw = evaluate(ours, (x, weight), dy, **geometry)
    usual, exact = (
        evaluate(stock, (x[..., -600:].to(to), weight.to(to)), dy[..., -600:], **geometry)
        for to in (torch.float16, torch.float64)
    )
    for results in zip((y, dx, dw), usual, exact, strict=True):
        assert_conforms(*(result[..., -500:] for result in results))


def test_side_stream_and_graph_capture():
    tensors = operands((8, 32, 14, 14), (3, 3), torch.bfloat16, "channels_last")
    dy, stream, graph = torch.randn_like(tensors[0]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with context.record() as calls, torch.cuda.graph(graph, stream=stream):
        replayed = evaluate(ours, tensors, dy, padding=1)
    tensors[0].normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, evaluate(ours, tensors, dy, padding=1)))
    assert backends(calls, "depthwise") == {"triton"}
