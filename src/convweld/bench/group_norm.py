"""GroupNorm and SiLU, forward plus backward, beside eager PyTorch and torch.compile.

Maps and parameters are bfloat16, with no autocast. Under autocast stock would return float32, which in a network is
only ever rounded to bfloat16 for a convolution. By itself, our side keeps a copy of its input, and gives its result and
its input's gradient in the default layout, as stock does. Between two fused convolutions it need not, so that is timed
too. So is our side on a map and a gradient in the default layout.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convweld.bench import inputs, results, sides, timing
from convweld.bench.sides import OURS, PEERS
from convweld.bench.softmax import speed_up
from convweld.nn._direct import Sketch
from convweld.ops.elementwise.activations import Activation
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.context import record
from convweld.runtime.execute import RUNS_BEFORE_REPLAY

SHAPES = ((8, 128, 256, 256), (1, 128, 1024, 1024), (2, 32, 128, 128, 128), (16, 320, 64, 64), (8, 512, 64, 64))
_DTYPE = torch.bfloat16
_GROUPS = 32
_PASSES = 5  # forward reads the map and writes one; backward reads two and writes one
_SIDES = (*PEERS, OURS)
_INSIDE, _DEFAULT_LAYOUT = "inside", "default_layout"
_OUR_WAYS = (OURS, _DEFAULT_LAYOUT, _INSIDE)


class Computed(NamedTuple):
    output: Tensor
    input_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor


def _step(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> Computed:
    output = forward(x)
    return Computed(output, *torch.autograd.grad(output, [x, *model.parameters()], gradient))


def _inside_a_network(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    sketch, settings = Sketch(x=x), NormSettings(True, spans="group", channel_groups=norm.num_groups)
    given = {"weight": norm.weight, "bias": norm.bias, "momentum": 0.0, "eps": norm.eps}
    sketch.node("activation", Activation("silu"), x=sketch.node("norm", settings, given.items(), x="x"))
    return sketch.run(steady=("x",))  # nothing can write to a map inside a network, so backward needs no copy of it


def checked_steps(shape: tuple[int, ...], device: torch.device) -> dict[str, Callable[[], Computed]]:
    """Each side's forward and backward. Raises if a result of ours is over twice as far from float32's as eager's."""
    torch.compiler.reset()  # past its limit of traces, the compiled side would run eagerly
    torch.manual_seed(0)
    model = nn.Sequential(norm := nn.GroupNorm(_GROUPS, shape[1]), nn.SiLU()).to(device, _DTYPE)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    # Noise alone is normalized already, and would pass with wrong statistics.
    means = torch.randn(*shape[:2], *[1] * (len(shape) - 2), dtype=_DTYPE, device=device)
    x = inputs.channels_last(2 * torch.randn(shape, dtype=_DTYPE, device=device) + means).requires_grad_()
    gradient = torch.randn_like(x)
    steps: dict[str, Callable[[], Computed]] = {
        side: functools.partial(_step, *sides.prepare(side, model, device), x, gradient) for side in _SIDES
    }
    steps[_INSIDE] = functools.partial(_step, model, functools.partial(_inside_a_network, norm), x, gradient)
    contiguous = x.detach().contiguous().requires_grad_(), gradient.contiguous()
    steps[_DEFAULT_LAYOUT] = functools.partial(_step, *sides.prepare(OURS, model, device), *contiguous)
    wide = copy.deepcopy(model).float()
    exact = _step(wide, wide, x.detach().float().requires_grad_(), gradient.float())
    errors = {side: [*map(results.relative_error, steps[side](), exact)] for side in (*_OUR_WAYS, "eager")}
    for way in _OUR_WAYS:
        for name, error, eager in zip(Computed._fields, errors[way], errors["eager"], strict=True):
            if not error <= 2 * eager:
                raise RuntimeError(f"group norm of {list(shape)}: {name} is off by {error:.2g}, eager's {eager:.2g}")
    return steps


def measure(shape: tuple[int, ...]) -> dict[str, Any]:
    steps = checked_steps(shape, torch.device("cuda"))
    with record() as calls:
        steps[OURS]()
    if not any(call.op == "group_norm" for call in calls):
        raise RuntimeError(f"group norm of {list(shape)} did not run on convweld")
    for way in _OUR_WAYS * RUNS_BEFORE_REPLAY:
        steps[way]()
    times = {side: round(timing.autograd_time(step, 11), 2) for side, step in steps.items()}
    return {
        "case": str(list(shape)),
        "kernels": [f"{call.backend}:{call.kernel}" for call in calls],
        "bytes": _PASSES * math.prod(shape) * _DTYPE.itemsize,
        "inside_us": times.pop(_INSIDE),
        "default_layout_us": times.pop(_DEFAULT_LAYOUT),
        "us": times,
    }


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the group norm benchmark needs a GPU, and PyTorch finds none")
    rows = [measure(shape) for shape in (SHAPES[-1:] if quick else SHAPES)]
    return results.report("group_norm", command, rows, copy_bytes_per_us=round(timing.copy_bandwidth()))


def table(report: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        floor = row["bytes"] / report["copy_bytes_per_us"]
        times = (f"{time:.0f}" for time in (floor, *(row["us"][side] for side in _SIDES)))
        ours = (row["us"][OURS], row["default_layout_us"], row["inside_us"])
        over_the_floor = (f"{time / floor:.2f}×" for time in ours)
        return [row["case"], *times, f"{speed_up(row):.2f}×", *over_the_floor]

    header = [
        "Map",
        "Floor, µs",
        "Eager",
        "torch.compile",
        "convweld",
        "Speed-up",
        "Ours over the floor",
        "In the default layout",
        "Inside a network",
    ]
    return results.markdown(report, header, map(line, report["rows"]))
