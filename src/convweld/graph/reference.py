"""A graph of primitives in plain PyTorch, differentiated by autograd: the specification, and the fallback."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.graph.nodes import RUNNING_ROLES, Add, Graph, Node
from convweld.ops.common.library import in_float32, might_hang, might_overrun
from convweld.ops.conv.problem import Window
from convweld.ops.elementwise.activations import activate
from convweld.ops.layer_norm.reference import layer_norm
from convweld.ops.norm.reference import norm
from convweld.ops.resample.reference import average_pool, interpolate
from convweld.runtime.context import Call, Context

Watcher = Callable[[Node, Mapping[str, Any], Tensor], None]  # told each node, its operands by role, and its output


def convolve(window: Window, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (axes := weight.dim() - 2):
        return F.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)
    sides = window.sides(x.shape[-axes:], weight.shape[2:])
    if window.padding == "same":
        surplus = [amount for before, after in reversed(sides) for amount in (0, after - before)]
        x = F.pad(x, surplus) if any(amount != 0 for amount in surplus) else x
    function, stride = getattr(F, f"conv{axes}d"), window.stride
    if might_overrun(weight) and max(stride) > 1 and not any(map(any, sides)):
        # Unlike a slice, the pool keeps the layout in backward too.
        steps: Any = (..., *(slice(None, None, step) for step in stride))
        x = F.avg_pool2d(x, 1, stride) if axes == 2 else x[steps]
        stride = (1,) * axes
    geometry = (stride, [before for before, _ in sides], window.dilation, window.groups)
    if window.groups > 1 and weight.shape[1] == 1 and might_hang(x):
        return in_float32(lambda *operands: function(*operands, *geometry), x, weight, bias)
    return function(x, weight, bias, *geometry)


def shift(_: None, x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.to(x.dtype).view(-1, *[1] * (x.dim() - 2))


def _add(settings: Add, x: Tensor, z: Tensor) -> Tensor:
    return (x + z).to(x.dtype) if settings.keeps_dtype else x + z


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "conv": convolve,
    "transposed": lambda phases, x, weight: getattr(F, f"conv_transpose{x.dim() - 2}d")(
        x, weight, None, phases.factors
    ),
    "norm": norm,
    "layer_norm": layer_norm,
    "activation": lambda act, x, slopes=None: activate(x, act, slopes),
    "shift": shift,
    "add": _add,
    "scale": lambda _, x, scale: x * scale,
    "max_pool": lambda pool, x: getattr(F, f"max_pool{len(pool.size)}d")(x, *pool[:3], 1, pool.ceil_mode),
    "avg_pool": average_pool,
    "interpolate": interpolate,
    "cat": lambda _, **parts: torch.cat(list(parts.values()), 1),
    "slice": lambda channels, x: x[:, channels.first : channels.end],
    "mean": lambda _, x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "multiply": lambda _, x, z: torch.mul(x, z),
}
_RECORDED = {"layer_norm": "layer_norm", "max_pool": "pool", "avg_pool": "pool", "interpolate": "upsample"}


def evaluate(graph: Graph, given: Mapping[str, Any], watch: Watcher | None = None) -> Tensor:
    values = dict(given)
    for node in graph.nodes:
        operands = {role: values[value] for role, value in node.inputs.items()}
        values[node.output] = _FUNCTIONS[node.op](node.settings, **operands)
        if watch:
            watch(node, operands, values[node.output])
        for value in node.inputs.values():
            if graph.readers[value][-1][0] is node:
                values.pop(value, None)
    return values[graph.output]


def without_advancing(graph: Graph) -> Graph:
    """The same values, for a graph that has run once already."""

    def again(node: Node) -> Node:
        if node.op != "norm" or not node.settings.batch_statistics:
            return node
        return node._replace(inputs={role: value for role, value in node.inputs.items() if role not in RUNNING_ROLES})

    return Graph(tuple(map(again, graph.nodes)))


def recorder(context: Context, reason: str) -> Watcher | None:
    """Records each convolution, norm, pool and upsampling. Convolutions are PyTorch's, as the vendor's are."""

    def watch(node: Node, operands: Mapping[str, Any], output: Tensor) -> None:
        if node.op == "conv":
            op = "depthwise" if node.settings.groups > 1 and operands["weight"].shape[1] == 1 else "conv"
        elif node.op == "norm":
            op = node.settings.recorded_as
        elif node.op in _RECORDED:
            op = _RECORDED[node.op]
        else:
            return
        backend = "vendor" if node.op == "conv" and context.backend == "vendor" else "reference"
        context.note(Call(op, "forward", backend, f"torch_{op}", reason, node.output))
        if output.grad_fn is not None:
            backward = Call(op, "backward", backend, "autograd", reason, node.output)
            output.grad_fn.register_hook(lambda *_: context.note(backward))

    return watch if context.recordings else None
