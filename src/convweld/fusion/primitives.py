"""Reading the calls of a captured graph as primitives."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from convweld.fusion import calls, channels, transposed, windows
from convweld.fusion.aliasing import is_private
from convweld.fusion.dynamo import example
from convweld.fusion.readings import Reading, fixed, is_map, is_one_pixel, is_plane
from convweld.graph.nodes import SCALAR_ROLES, Add, Multiply, Node, Scale
from convweld.nn import _markers
from convweld.ops.common.tensors import is_traced
from convweld.ops.conv.problem import Window
from convweld.ops.elementwise.activations import Activation
from convweld.ops.layer_norm.problem import LayerNorm
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.torch_compat import hint


class Primitive(NamedTuple):
    node: Node
    operands: dict[str, Any]  # by value: a node of the captured graph, or a float


_IN_PLACE = {"inplace": False}
# Each activation's parameters after the input, with their defaults.
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("relu", "relu6", "silu", "hardswish", "hardsigmoid", "mish"), _IN_PLACE),
    "sigmoid": {},
    "tanh": {},
    "elu": {"alpha": 1.0, **_IN_PLACE},
    "gelu": {"approximate": "none"},
    "leaky_relu": {"negative_slope": 0.01, **_IN_PLACE},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0, **_IN_PLACE},
}


def _conv(node: fx.Node) -> Reading | None:
    x, weight, bias, window, _ = node.args
    settings, filters = Window(*fixed(window)), example(weight)
    if not is_traced(filters) or weight.meta.get("opaque") or filters.dim() not in (2, example(x).dim()):  # type: ignore[union-attr]
        return None
    stands_alone = settings.groups > 1 and filters.shape[1] == 1 and filters.dim() != 4  # a depthwise line or volume
    return None if stands_alone else Reading("conv", settings, {"x": x, "weight": weight, "bias": bias})


def _norm(node: fx.Node) -> Reading | None:
    x, tensors, momentum, eps, settings, _ = node.args
    operands = {"x": x, **dict(zip(_markers.NORM_ROLES, tensors, strict=True)), "momentum": momentum, "eps": eps}  # type: ignore[arg-type]
    return Reading("norm", NormSettings(*fixed(settings)), operands)


def _layer_norm(node: fx.Node) -> Reading | None:
    x, weight, bias, eps, widens = node.args
    return Reading("layer_norm", LayerNorm(bool(widens)), {"x": x, "weight": weight, "bias": bias, "eps": eps})


def _activation(node: fx.Node) -> Reading | None:
    called = calls.name_of(node) or ""
    name = called.removesuffix("_")
    given = calls.bound(node, _ACTIVATIONS[name])
    if given is None or not all(isinstance(setting, bool | int | float | str) for setting in given.values()):
        return None
    if name == "hardtanh" and (given["min_val"], given["max_val"]) != (0, 6):
        return None
    if name == "elu" and not isinstance(given["inplace"], bool):  # it is `elu_`'s scale
        return None
    slope = float(given.get("negative_slope", given.get("alpha", 0)))
    name = "relu6" if name == "hardtanh" else "gelu_tanh" if given.get("approximate") == "tanh" else name
    in_place = bool(given.get("inplace")) or called.endswith("_")
    return Reading("activation", Activation(name, slope), {"x": node.args[0]}, in_place)


def is_activation(node: fx.Node) -> bool:
    """One with no slopes to learn."""
    return (calls.name_of(node) or "").removesuffix("_") in _ACTIVATIONS and _activation(node) is not None


def _prelu(node: fx.Node) -> Reading | None:
    """Under autocast it may narrow its input, which no other activation does. It then stays with PyTorch."""
    weight = (calls.bound(node, {"weight": None}) or {}).get("weight")
    slopes, x = example(weight), example(node.args[0])
    if not (is_traced(slopes) and slopes.dim() == 1 and slopes.device == x.device and example(node).dtype == x.dtype):
        return None
    name = "prelu_shared" if slopes.shape[0] == 1 else "prelu"
    return Reading("activation", Activation(name), {"x": node.args[0], "slopes": weight})


def _takes_two_maps(node: fx.Node) -> bool:
    both = len(node.args) == 2 and not node.kwargs and all(map(is_map, node.args))
    return both and len({(example(each).device, example(each).dim()) for each in node.args}) == 1


def _is_by_channel(z: Any, x: Any) -> bool:
    """Whether z has one number for each channel of each of x's samples."""
    (*rows, sides), (*x_rows, x_sides) = ((*example(each).shape[:2], example(each).shape[2:]) for each in (z, x))
    return is_one_pixel(sides) and not is_one_pixel(x_sides) and list(map(hint, rows)) == list(map(hint, x_rows))


def _operands(node: fx.Node, in_place: bool) -> tuple[dict[str, Any], bool]:
    """By role, with the map first; and whether the other goes by channel."""
    x, z = node.args[::-1] if not in_place and _is_by_channel(*node.args) else node.args
    return {"x": x, "z": z}, _is_by_channel(z, x)


def _add(node: fx.Node) -> Reading | None:
    if not _takes_two_maps(node):
        return None
    in_place, shapes = calls.name_of(node) != "add", {tuple(map(hint, example(each).shape)) for each in node.args}
    operands, by_channel = _operands(node, in_place)
    return Reading("add", Add(in_place, len(shapes) > 1, by_channel), operands, in_place)


def _times(node: fx.Node) -> Reading | None:
    """A product with a constant, or a division by one."""
    name = calls.name_of(node) or ""
    constant: Any = node.args[-1]
    if len(node.args) != 2 or node.kwargs or type(constant) not in (int, float) or not 1e-30 < abs(constant) < 1e30:
        return None
    act = Activation("times", float(constant) if "mul" in name else 1 / constant)
    return Reading("activation", act, {"x": node.args[0]}, name.endswith("_") or name.startswith("i"))


def _product(node: fx.Node) -> Reading | None:
    if not _takes_two_maps(node):
        return _times(node)
    in_place = calls.name_of(node) == "mul_"
    if node.all_input_nodes[-1].meta.get("drops_channels"):
        return Reading("scale", Scale(by_channel=True), {"x": node.args[0], "scale": node.args[1]}, in_place)
    if in_place:
        return None
    for x, scale in node.args, node.args[::-1]:
        factors = example(scale)
        one_a_sample = all(type(size) is int and size == 1 for size in factors.shape[1:])
        if one_a_sample and not factors.requires_grad and factors.dtype == example(x).dtype:
            return Reading("scale", Scale(), {"x": x, "scale": scale})
    operands, by_channel = _operands(node, in_place)
    return Reading("multiply", Multiply(by_channel), operands)


def takes_mean(node: fx.Node) -> bool:
    """Whether it gives a map's mean over pixels, as [samples, channels, 1, 1]."""
    if not (node.args and is_plane(node.args[0])):
        return False
    if calls.name_of(node) == "adaptive_avg_pool2d":
        return (calls.bound(node, {"output_size": 0}) or {}).get("output_size") in (1, (1, 1), [1, 1])
    given = calls.bound(node, {"dim": (), "keepdim": False}) if calls.name_of(node) == "mean" else None
    return bool(given and given["keepdim"] is True and given["dim"] in ((2, 3), [2, 3], (-2, -1), [-2, -1]))


def _mean(node: fx.Node) -> Reading | None:
    if takes_mean(node):
        return Reading("mean", None, {"x": node.args[0]})
    return windows.adaptive_pool(node) if calls.name_of(node) == "adaptive_avg_pool2d" else None


# By a marker, or by a stock call's name.
_READERS: dict[Any, Callable[[fx.Node], Reading | None]] = {
    _markers.convolution: _conv,
    _markers.norm: _norm,
    _markers.layer_norm: _layer_norm,
    _markers.shift: lambda node: Reading("shift", None, {"x": node.args[0], "bias": node.args[1]}),
    **{name + suffix: _activation for name in _ACTIVATIONS for suffix in ("", "_")},
    **dict.fromkeys(calls.TRANSPOSED, transposed.reading),
    "prelu": _prelu,
    **dict.fromkeys(("add", "add_", "iadd"), _add),
    **dict.fromkeys(("mul", "mul_"), _product),
    **dict.fromkeys(("imul", "truediv", "itruediv", "div", "div_"), _times),
    **windows.READERS,
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool3d"), windows.adaptive_pool),
    **dict.fromkeys(("mean", "adaptive_avg_pool2d"), _mean),
}


def _reading(node: fx.Node) -> Reading | None:
    name: Any = node.target if node.target in calls.MARKERS else calls.name_of(node)
    if name in channels.READERS:
        return channels.READERS[name](node)
    return _READERS[name](node) if name in _READERS and node.args and is_map(node.args[0]) and is_map(node) else None


def _primitive(node: fx.Node, roots: dict[fx.Node, fx.Node]) -> Primitive | None:
    reading = _reading(node)
    if reading is None or (reading.in_place and not is_private(reading.operands["x"], roots)):
        return None
    operands = {role: given for role, given in reading.operands.items() if given is not None}
    if any(isinstance(value := example(given), Tensor) and not is_traced(value) for given in operands.values()):
        return None  # a subclass
    names = {role: f"{node.name}.{role}" if role in SCALAR_ROLES else given.name for role, given in operands.items()}
    return Primitive(
        Node(reading.op, names, node.name, reading.settings), {names[role]: operands[role] for role in names}
    )


def read(graph: fx.Graph, roots: dict[fx.Node, fx.Node]) -> dict[fx.Node, Primitive]:
    return {node: found for node in graph.nodes if (found := _primitive(node, roots))}
