"""3-D depthwise convolution, forward plus both gradients, beside PyTorch in both layouts with `cudnn.benchmark` on."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from convweld.bench import depthwise, results, sides, timing
from convweld.ops.depthwise.api import depthwise_conv3d
from convweld.runtime.device import Device, describe

LAYOUTS = {"channels_last": torch.channels_last_3d, "nchw": torch.contiguous_format}
_REPEATS = 5  # few, since PyTorch's side is slow


class Case(NamedTuple):
    input: tuple[int, int, int, int, int]
    kernel: tuple[int, int, int]  # odd sides
    stride: tuple[int, int, int] = (1, 1, 1)
    dtype: str = "bfloat16"

    @property
    def geometry(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": tuple(taps // 2 for taps in self.kernel)}


CASES = (
    # MedNeXt
    Case((2, 32, 128, 128, 128), (3, 3, 3)),
    Case((2, 64, 64, 64, 64), (3, 3, 3), stride=(2, 2, 2)),
    Case((2, 64, 64, 64, 64), (5, 5, 5)),
    Case((2, 128, 32, 32, 32), (5, 5, 5)),
    # 3D UX-Net
    Case((2, 48, 48, 48, 48), (7, 7, 7)),
    Case((2, 96, 24, 24, 24), (7, 7, 7)),
    # X3D
    Case((16, 24, 16, 112, 112), (5, 1, 1)),
    Case((16, 108, 16, 56, 56), (3, 3, 3), stride=(1, 2, 2)),
    Case((16, 108, 16, 28, 28), (3, 3, 3)),
    # ir-CSN
    Case((16, 256, 8, 14, 14), (3, 3, 3)),
)
_QUICK = CASES[-1:]


def operands(case: Case, layout: str, device: str = "cuda") -> depthwise.Operands:
    """Input, weight and incoming gradient: the same values in either layout."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
    batch, channels, *lengths = case.input
    outputs = [(length - 1) // stride + 1 for length, stride in zip(lengths, case.stride, strict=True)]
    x, weight, dy = (
        torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, case.dtype))
        for shape in (case.input, (channels, 1, *case.kernel), (batch, channels, *outputs))
    )
    return x.to(memory_format=LAYOUTS[layout]), weight / weight[0].numel() ** 0.5, dy.to(memory_format=LAYOUTS[layout])


def launches(cases: Sequence[Case], device: Device) -> depthwise.Launches:
    return depthwise.launches(depthwise_conv3d, operands, cases, device)


def measure(case: Case) -> dict[str, Any]:
    return case._asdict() | depthwise.beside_pytorch(depthwise_conv3d, case, partial(operands, case), _REPEATS)


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the 3-D depthwise benchmark needs a GPU, and PyTorch finds none")
    cases = _QUICK if quick else CASES
    depthwise.compile_all(launches(cases, describe(sides.default_device())))
    with sides.cudnn(benchmark=True):
        rows = [measure(case) for case in cases]
    return results.report("depthwise_3d", command, rows, copy_bytes_per_us=round(timing.copy_bandwidth()))


def _name(row: dict[str, Any]) -> str:
    shape, kernel, stride = ("×".join(map(str, row[name])) for name in ("input", "kernel", "stride"))
    return ", ".join([shape, kernel, *[f"stride {stride}"] * (max(row["stride"]) > 1), row["dtype"]])


def table(report: dict[str, Any]) -> str:
    cubic = [row for row in report["rows"] if len(set(row["kernel"])) == 1]
    last, first = (results.geometric_mean([depthwise.speed_up(row, layout) for row in cubic]) for layout in LAYOUTS)
    lead = f"Over PyTorch's better layout, with cubic filters: {last:.2f}× in channels-last and {first:.2f}× in NCDHW"
    return f"{lead} (geometric mean).\n\n{depthwise.layers_table(report, _name, 'NCDHW')}"
