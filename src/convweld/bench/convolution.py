"""Narrow, dilated and grouped convolutions, pass by pass: the automatic choice beside cuDNN with `cudnn.benchmark` on.

Maps are bfloat16 and channels-last. Our forward also takes the statistics for a norm. cuDNN leaves those to another
pass, which is timed apart and counts for nothing in the speed-up.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.bench import inputs, results, sides
from convweld.ops.common.sizes import ceil_div
from convweld.ops.conv import passes, vendor
from convweld.ops.conv.problem import STEM_CHANNELS, ConvProblem
from convweld.ops.norm import passes as norm_passes
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.clock import device_time
from convweld.runtime.context import state
from convweld.runtime.device import describe
from convweld.runtime.memory import map_form
from convweld.runtime.registry import registry
from convweld.runtime.tuner import Run

_DTYPE = torch.bfloat16
_NARROW = 32  # channels or filters


class Layer(NamedTuple):
    """Its filter has three taps along each axis, and is padded by its dilation."""

    batch: int
    channels: int
    filters: int
    side: int
    axes: int = 2
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    @property
    def name(self) -> str:
        options = [f"{name} {getattr(self, name)}" for name in ("stride", "dilation") if getattr(self, name) > 1]
        groups = [f"groups of {self.channels // self.groups}"] * (self.groups > 1)
        shape = f"{self.batch}×{self.side}{'²' if self.axes == 2 else '³'}"
        return ", ".join([f"{self.channels}→{self.filters}", shape, *groups, *options])


_RESNEXT = [(128, 56, 1), (256, 56, 2), (256, 28, 1), (512, 28, 2), (512, 14, 1), (1024, 14, 2), (1024, 7, 1)]
_REGNET = [(48, 112, 2), (48, 56, 1), (120, 56, 2), (120, 28, 1), (336, 28, 2), (336, 14, 1), (888, 14, 2), (888, 7, 1)]
LAYERS = (
    # U-Nets, DenseNet and nnU-Net
    Layer(32, 16, 16, 512),
    Layer(32, 32, 16, 512),
    Layer(32, 16, 21, 512),
    Layer(32, 128, 32, 256),
    Layer(32, 32, 32, 256),
    Layer(128, 128, 32, 56),
    Layer(2, 1, 32, 128, axes=3),
    Layer(2, 32, 32, 128, axes=3),
    Layer(2, 64, 32, 128, axes=3),
    # DeepLabV3
    *(Layer(16, 2048, 256, 64, dilation=dilation) for dilation in (12, 24, 36)),
    *(Layer(256, width, width, side, stride=stride, groups=32) for width, side, stride in _RESNEXT),
    *(Layer(256, width, width, side, stride=stride, groups=width // 24) for width, side, stride in _REGNET),
)


class Pass(NamedTuple):
    backend: str  # the one that the automatic choice takes
    chosen: Callable[[], Tensor]
    vendor: Callable[[], Tensor]


def _problem(layer: Layer, filters: int, device: torch.device) -> ConvProblem:
    shape: Any = (layer.batch, layer.channels, *[layer.side] * layer.axes)
    weight: Any = (filters, layer.channels // layer.groups, *[3] * layer.axes)
    window = {"stride": layer.stride, "padding": (layer.dilation,) * 2, "dilation": layer.dilation}
    by_axis: dict[str, Any] = {name: (setting,) * layer.axes for name, setting in window.items()}
    return ConvProblem(
        describe(device), _DTYPE, shape, weight, torch.float32, map_form(weight, _DTYPE).strides,
        groups=layer.groups, from_data=layer.channels <= STEM_CHANNELS, **by_axis,
    )  # fmt: skip


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    amounts = [0, 0] * (tensor.dim() - axis - 1) + [0, size - tensor.shape[axis]]
    return inputs.channels_last(F.pad(tensor, amounts))


def checked_passes(layer: Layer, device: torch.device) -> dict[str, Pass]:
    """By stage. Raises if the two sides of one differ by more than a rounding.

    As in a fused model, our side has its filters in eights, and a first layer has no data gradient.
    """
    theirs = _problem(layer, layer.filters, device)
    ours = replace(_problem(layer, ceil_div(layer.filters, 8) * 8, device), moments=True)
    generator, backend = torch.Generator(device).manual_seed(0), state.context.backend
    x, w, dy = (
        inputs.channels_last(torch.randn(shape, generator=generator, dtype=_DTYPE, device=device))
        for shape in (theirs.input, theirs.weight, theirs.output)
    )
    w /= math.sqrt(w[0].numel())
    our_x, our_w, our_dy = x, _padded(w, 0, ours.weight[0]), _padded(dy, 1, ours.weight[0])
    plan = partial(registry.plan, passes.OP, problem=ours, requested_backend=backend, strict=False)
    if pack := plan("pack_images").run if passes.packs(ours, backend) else None:
        our_x, our_w = pack(x), plan("pack_filters").run(our_w)

    def both(stage: str, our_call: Callable[[Run], Tensor], their_call: Callable[[Run], Tensor]) -> dict[str, Pass]:
        chosen, stock = plan(stage), getattr(vendor, stage)(theirs)
        return {stage: Pass(chosen.call.backend, partial(our_call, chosen.run), partial(their_call, stock))}

    real = slice(layer.filters)
    found = both("forward", lambda run: run(pack(x) if pack else x, our_w)[0][:, real], lambda run: run(x, w)[0])
    if not ours.from_data:
        found |= both("data_gradient", lambda run: run(our_dy, our_w, None), lambda run: run(dy, w, None))
    found |= both("weight_gradient", lambda run: run(our_x, our_dy)[real], lambda run: run(x, dy))
    for stage, each in found.items():
        if not (error := results.relative_error(each.chosen(), each.vendor())) <= torch.finfo(_DTYPE).eps:
            raise RuntimeError(f"the {stage.replace('_', ' ')} of {layer.name} differs from cuDNN's by {error:.2g}")
    return found


def measure(layer: Layer) -> dict[str, Any]:
    found = checked_passes(layer, torch.device("cuda"))
    y = found["forward"].vendor()
    norm = NormProblem(describe(y.device), _DTYPE, tuple(y.shape), _DTYPE)
    moments = registry.plan(norm_passes.OP, "moments", norm, None, strict=False).run
    times = {
        stage: {
            "backend": each.backend,
            "chosen_us": round(device_time(each.chosen), 1),
            "vendor_us": round(device_time(each.vendor), 1),
        }
        for stage, each in found.items()
    }
    return layer._asdict() | {"passes": times, "statistics_us": round(device_time(lambda: moments(y)), 1)}


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the convolution benchmark needs a GPU, and PyTorch finds none")
    with sides.cudnn(benchmark=True):
        return results.report("convolution", command, [*map(measure, LAYERS[4:6] if quick else LAYERS)])


def _speed_up(row: dict[str, Any]) -> float:
    theirs, ours = (sum(each[side] for each in row["passes"].values()) for side in ("vendor_us", "chosen_us"))
    return theirs / ours


def _cell(row: dict[str, Any], stage: str) -> str:
    if (found := row["passes"].get(stage)) is None:
        return ""
    theirs = f"{found['vendor_us']:.0f}" + f" + {row['statistics_us']:.0f}" * (stage == "forward")
    return f"{theirs} → {found['chosen_us']:.0f}" if found["backend"] == "triton" else f"{theirs}, kept"


def table(report: dict[str, Any]) -> str:
    layers = [(Layer(*(row[field] for field in Layer._fields)), row) for row in report["rows"]]
    lines = [
        [layer.name, *(_cell(row, stage) for stage in passes.STAGES), f"{_speed_up(row):.2f}×"] for layer, row in layers
    ]
    if narrow := [_speed_up(row) for layer, row in layers if min(layer.channels, layer.filters) <= _NARROW]:
        title = f"Geometric mean, up to {_NARROW} channels or filters"
        lines.append([title, "", "", "", f"**{results.geometric_mean(narrow):.2f}×**"])
    header = ["Layer", "Forward + statistics, µs", "Data gradient, µs", "Weight gradient, µs", "Speed-up"]
    return results.markdown(report, header, lines)
