"""Depthwise convolution, forward plus both gradients, beside PyTorch in both layouts with `cudnn.benchmark` on."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from convweld.bench import results, sides, timing
from convweld.ops.depthwise.api import depthwise_conv2d
from convweld.runtime.context import record
from convweld.runtime.device import Device
from convweld.runtime.precompile import planning_for

LAYOUTS = {"channels_last": torch.channels_last, "nchw": torch.contiguous_format}
_TOLERANCE = {"bfloat16": 4e-3, "float16": 5e-4, "float32": 2e-5}  # twice a rounding; in float32, a long sum's drift


Operands = tuple[Tensor, Tensor, Tensor]
Launches = list[tuple[Any, tuple[Any, ...]]]


class Layer(Protocol):
    """A case of any rank."""

    @property
    def dtype(self) -> str: ...
    @property
    def geometry(self) -> dict[str, Any]: ...


class Case(NamedTuple):
    batch: int
    channels: int
    side: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    dtype: str = "bfloat16"
    multiplier: int = 1

    @property
    def geometry(self) -> dict[str, int]:
        return {"stride": self.stride, "padding": self.kernel // 2 * self.dilation, "dilation": self.dilation}


CASES = (
    # MobileNetV2, EfficientNet-B0, ConvNeXt-T
    Case(256, 32, 112, 3),
    Case(256, 96, 112, 3, stride=2),
    Case(256, 144, 56, 3),
    Case(256, 384, 14, 3),
    Case(256, 144, 56, 5, stride=2),
    Case(256, 240, 28, 5),
    Case(256, 672, 14, 5),
    Case(256, 96, 56, 7),
    Case(256, 384, 14, 7),
    Case(256, 768, 7, 7),
    # RepLKNet and its kin
    Case(64, 128, 56, 13),
    Case(64, 128, 56, 31),
    Case(64, 512, 14, 27),
    Case(64, 1024, 7, 13),
    Case(32, 96, 75, 17, dtype="float16"),
    # DeepLabV3+ on Xception
    Case(16, 2048, 33, 3, dilation=18, dtype="float32"),
    Case(8, 728, 65, 3, dtype="float32"),
    Case(8, 128, 257, 3, stride=2, dtype="float32"),
    # Less common forms
    Case(32, 960, 32, 5, dilation=2, dtype="float16"),
    Case(64, 64, 56, 3, multiplier=2),
    Case(32, 128, 28, 13, dtype="float32"),
)
_QUICK = (CASES[3], CASES[12])


def operands(case: Case, layout: str, device: str = "cuda") -> Operands:
    """Input, weight and incoming gradient: the same values in either layout."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
    filters, side = case.channels * case.multiplier, (case.side - case.kernel % 2) // case.stride + 1
    x, weight, dy = (
        torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, case.dtype))
        for shape in (
            (case.batch, case.channels, case.side, case.side),
            (filters, 1, case.kernel, case.kernel),
            (case.batch, filters, side, side),
        )
    )
    return x.to(memory_format=LAYOUTS[layout]), weight / case.kernel, dy.to(memory_format=LAYOUTS[layout])


def _stock(x: Tensor, weight: Tensor, **geometry: Any) -> Tensor:
    convolution: Any = functional.conv2d if x.dim() == 4 else functional.conv3d
    return convolution(x, weight, groups=x.shape[1], **geometry)


def step(convolve: Callable[..., Tensor], case: Layer, x: Tensor, weight: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    leaves = (x.detach().requires_grad_(), weight.detach().requires_grad_())
    y = convolve(*leaves, **case.geometry)
    return y, *torch.autograd.grad(y, leaves, dy)


def launches(
    convolve: Callable[..., Tensor], make_operands: Callable[..., Operands], cases: Sequence[Layer], device: Device
) -> Launches:
    """All that these cases would launch on a GPU, with dtypes in place of tensors."""
    with planning_for(device) as listing:
        for case, layout in itertools.product(cases, LAYOUTS):
            step(convolve, case, *make_operands(case, layout, "meta"))
    return [(launch, tuple(getattr(each, "dtype", each) for each in leading)) for launch, leading in listing.launches]


def compile_all(listed: Launches) -> None:
    from convweld.runtime import compiler

    for launch, leading in listed:
        launch.compile_ahead(leading)
    compiler.wait_for_all()


def _time(convolve: Callable[..., Tensor], case: Layer, tensors: Operands, repeats: int) -> float:
    return round(timing.autograd_time(lambda: step(convolve, case, *tensors), repeats), 1)


def beside_pytorch(
    convolve: Callable[..., Tensor], case: Layer, in_layout: Callable[[str], Operands], repeats: int
) -> dict[str, Any]:
    """In each layout, check our results against float64, and then time both sides."""
    exact = step(_stock, case, *(tensor.double() for tensor in in_layout("nchw")))
    row: dict[str, Any] = {}
    for layout in LAYOUTS:
        tensors = in_layout(layout)
        with record() as calls:
            found = step(convolve, case, *tensors)
        error = max(map(results.relative_error, found, exact))
        if calls[0].backend == "triton" and not error <= _TOLERANCE[case.dtype]:
            raise RuntimeError(f"depthwise convolution is off by {error:.2g} on {case} in {layout}")
        row["kernel_family"] = calls[0].kernel
        row["bytes"] = 3 * (tensors[0].nbytes + tensors[2].nbytes)
        row[layout] = {
            "backend": calls[0].backend,
            "error": error,
            "convweld_us": _time(convolve, case, tensors, repeats),
            "pytorch_us": _time(_stock, case, tensors, repeats),
        }
    return row


def measure(case: Case, repeats: int = 11) -> dict[str, Any]:
    return case._asdict() | beside_pytorch(depthwise_conv2d, case, partial(operands, case), repeats)


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the depthwise benchmark needs a GPU, and PyTorch finds none")
    with sides.cudnn(benchmark=True):
        rows = [measure(case) for case in (_QUICK if quick else CASES)]
    return results.report("depthwise", command, rows, copy_bytes_per_us=round(timing.copy_bandwidth()))


def speed_up(row: dict[str, Any], layout: str) -> float:
    """Over PyTorch in whichever layout is faster for it."""
    return min(row[name]["pytorch_us"] for name in LAYOUTS) / row[layout]["convweld_us"]


def _name(row: dict[str, Any]) -> str:
    options = [f"{name} {row[name]}" for name in ("stride", "dilation", "multiplier") if row[name] != 1]
    shape = f"{row['batch']}×{row['channels']}×{row['side']}×{row['side']}"
    return ", ".join([shape, f"{row['kernel']}×{row['kernel']}", *options, row["dtype"]])


def layers_table(report: dict[str, Any], name: Callable[[dict[str, Any]], str], contiguous: str) -> str:
    """A line a case. `contiguous` is what the contiguous layout is called at this rank."""
    header = ["Input, kernel", "Family", "Floor, µs"]
    for layout in ("Channels-last", contiguous):
        header += [f"{layout}: PyTorch, µs", "convweld, µs", "Speed-up"]
    lines = []
    for row in report["rows"]:
        line = [name(row), row["kernel_family"], f"{row['bytes'] / report['copy_bytes_per_us']:.0f}"]
        for layout in LAYOUTS:
            theirs, ours = row[layout]["pytorch_us"], row[layout]["convweld_us"]
            line += [f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.1f}×"]
        lines.append(line)
    return results.markdown(report, header, lines)


def table(report: dict[str, Any]) -> str:
    plain = [row for row in report["rows"] if row["dtype"] != "float32" and row["dilation"] == row["multiplier"] == 1]
    summary = []
    if small := [speed_up(row, "channels_last") for row in plain if row["kernel"] <= 7]:
        summary.append(f"kernels 3 to 7 in channels-last, {results.geometric_mean(small):.2f}× (geometric mean)")
    if large := [row for row in plain if row["kernel"] >= 13]:
        last, first = (min(speed_up(row, layout) for row in large) for layout in LAYOUTS)
        summary.append(f"kernels 13 to 31, at least {first:.1f}× in NCHW and {last:.1f}× in channels-last")
    lead = f"Over PyTorch's better layout, in 16 bits, undilated and with one filter a channel: {'; '.join(summary)}."
    return "\n\n".join([lead] * bool(summary) + [layers_table(report, _name, "NCHW")])
