"""Depthwise convolution over every common kernel, side, layout and dtype, to find where we are at our worst."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from convweld.bench import depthwise, results, sides
from convweld.bench.depthwise import LAYOUTS, Case
from convweld.ops.depthwise.api import depthwise_conv2d
from convweld.runtime.device import Device, describe

_CHANNELS = 192
_ELEMENTS = 2**25  # in a map, about
_SIDES = (7, 14, 22, 32, 38, 56, 130)
_DTYPES = ("bfloat16", "float16", "float32")
CASES = tuple(
    Case(max(1, _ELEMENTS // (_CHANNELS * side**2)), _CHANNELS, side, kernel, dtype=dtype)
    for kernel, dtype, side in itertools.product(range(3, 10), _DTYPES, _SIDES)
)
_QUICK = tuple(case for case in CASES if (case.kernel, case.dtype) == (5, "float16") and 30 <= case.side <= 40)


def _measure(case: Case) -> dict[str, Any]:
    """cuDNN's search takes over a second a shape, so it is on only where it changes a close result."""
    with sides.cudnn(benchmark=case.dtype == "float16" and case.kernel in (3, 5)):
        return depthwise.measure(case, repeats=5)


def launches(cases: Sequence[Case], device: Device) -> depthwise.Launches:
    return depthwise.launches(depthwise_conv2d, depthwise.operands, cases, device)


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the depthwise sweep needs a GPU, and PyTorch finds none")
    cases = _QUICK if quick else CASES
    depthwise.compile_all(launches(cases, describe(sides.default_device())))
    return results.report("depthwise_sweep", command, [_measure(case) for case in cases])


def table(report: dict[str, Any]) -> str:
    """Each cell is the least speed-up over PyTorch in that layout, and the side at which it falls."""
    dtypes = list(dict.fromkeys(row["dtype"] for row in report["rows"]))
    columns = list(itertools.product(dtypes, LAYOUTS))

    def worst(kernel: int, dtype: str, layout: str) -> str:
        rows = (row for row in report["rows"] if (row["kernel"], row["dtype"]) == (kernel, dtype))
        ratio, side = min((row[layout]["pytorch_us"] / row[layout]["convweld_us"], row["side"]) for row in rows)
        return f"{ratio:.2f}× at {side}"

    kernels = sorted({row["kernel"] for row in report["rows"]})
    lines = [[f"{kernel}×{kernel}", *(worst(kernel, *column) for column in columns)] for kernel in kernels]
    return results.markdown(report, ["Kernel", *(f"{dtype}, {layout}" for dtype, layout in columns)], lines)
