"""What conformance tests share. The oracle is stock PyTorch in float64."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # gone by torch 2.16
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

on_hopper = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")


def errors(found, exact):
    """Worst and root-mean-square error, each over the same measure of the exact values."""
    gap, exact = found.detach().double() - exact.detach().double(), exact.detach().double()
    return float(gap.abs().max() / exact.abs().max()), float(gap.norm() / exact.norm())


def assert_conforms(ours, stock, exact, name="", dtype=None):
    """Our error is at most twice stock's own, plus a rounding or, in float32, the few that a long sum collects."""
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype), name
    if not exact.any():
        assert not ours.any(), name
        return
    dtype = dtype or ours.dtype
    rounding = torch.finfo(dtype).eps * (8 if dtype.itemsize >= 4 else 0.5)
    for kind, our_error, stock_error in zip(("worst", "rms"), errors(ours, exact), errors(stock, exact), strict=True):
        bound = 2 * stock_error + rounding
        assert our_error <= bound < 1, f"{name}: {kind} error {our_error:.3g}, stock's {stock_error:.3g}"


def ran(calls, op, direction=None):
    """The (back end, kernel) pairs recorded for an op."""
    return {(call.backend, call.kernel) for call in calls if call.op == op and direction in (None, call.direction)}


def backends(calls, op, direction=None):
    return {backend for backend, _ in ran(calls, op, direction)}


def assert_repeats(run, times=10):
    """`run` returns tensors with the same bits every time. A difference means a race."""
    first = [tensor.clone() for tensor in run()]
    for _ in range(times - 1):
        for index, (old, new) in enumerate(zip(first, run(), strict=True)):
            assert torch.equal(old, new), f"result {index} changed between runs"
