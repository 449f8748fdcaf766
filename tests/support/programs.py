"""Random small networks, drawn by Hypothesis as Python source. A new op joins by one entry in `STEPS`."""

import contextlib
import copy
import math
import textwrap

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation, StochasticDepth

from tests.support.training import randomized


class Flattening(torch.autograd.Function):
    """It needs stock's strides in forward."""

    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class WrittenOut(FrozenBatchNorm2d):
    """A class that convweld does not know, so only its arithmetic can be matched."""


NAMES = {"torch": torch, "F": F, "Flattening": Flattening}


class Draft:
    """A forward under way. Each line is tried on stock modules, and is dropped if it raises."""

    def __init__(self, draw, inputs):
        self.draw, self.lines, self.model = draw, [], nn.Module()
        self.inputs = inputs
        self.maps = {f"x{index}": given for index, given in enumerate(inputs)}

    def choice(self, *options):
        return self.draw(st.sampled_from(options))

    def pick(self, like=None):
        """A map's name, most often the newest. With `like`, one of that map's shape."""
        names = [name for name in self.maps if like is None or self.maps[name].shape == self.maps[like].shape]
        return self.choice(*[names[-1]] * (len(names) if like is None else 0), *reversed(names))

    def channels(self, name):
        return self.maps[name].shape[1]

    def module(self, new):
        """The name of this module, or now and then of an earlier one like it, which is then shared."""
        alike = [name for name, old in self.model.named_children() if repr(old) == repr(new)]
        name = self.choice(*[f"m{len(self.model._modules)}"] * 3, *alike)
        if name not in alike:
            self.model.add_module(name, new.double())
        return f"self.{name}"

    def add(self, template):
        """`{y}` stands for the new map's name."""
        line = template.replace("{y}", f"y{len(self.lines)}")
        names = {**NAMES, "self": copy.deepcopy(self.model)}
        names |= {f"x{index}": given.clone() for index, given in enumerate(self.inputs)}
        with contextlib.suppress(RuntimeError, ValueError), torch.no_grad():
            exec("\n".join([*self.lines, line]), names)
            found = {name: value for name, value in names.items() if isinstance(value, torch.Tensor)}
            if all(
                value.dim() == 4 and 0 < value.shape[1] <= 48 and value[:, 0].numel() >= 8 for value in found.values()
            ):
                self.lines.append(line)
                self.maps = found


def convolution(draft, x):
    channels, bias = draft.channels(x), draft.choice(False, True)
    kind = draft.choice("1×1", "3×3", "widening", "depthwise", "strided", "strided 1×1")
    filters = 3 * channels if kind == "widening" else channels if kind == "depthwise" else draft.choice(channels, 8)
    size, stride = 1 if "1×1" in kind or kind == "widening" else 3, 1 + ("strided" in kind)
    conv = nn.Conv2d(
        channels, filters, size, stride, size // 2, groups=channels if kind == "depthwise" else 1, bias=bias
    )
    return draft.module(conv.requires_grad_(draft.choice(True, True, False))), filters


def own_norm(draft, module):
    return draft.module(randomized(module).cpu())


def by_sample(draft, channels, axes):
    instance, affine = getattr(nn, f"InstanceNorm{axes}d"), draft.choice(True, False)
    return draft.choice(
        lambda: nn.GroupNorm(math.gcd(channels, draft.choice(1, 2, 3, 8)), channels, affine=affine),
        lambda: instance(channels, affine=affine),
        lambda: instance(channels, affine=affine, track_running_stats=True).train(draft.choice(True, False)),
    )()


def norm(draft, channels):
    build = draft.choice(
        *[lambda: nn.BatchNorm2d(channels)] * 4,
        lambda: nn.BatchNorm2d(channels, momentum=0.2).eval(),
        lambda: nn.BatchNorm2d(channels, momentum=0.3).eval().requires_grad_(False),
        lambda: nn.BatchNorm2d(channels, affine=False, momentum=None),
        lambda: nn.BatchNorm2d(channels, track_running_stats=False),
        lambda: FrozenBatchNorm2d(channels),
        lambda: WrittenOut(channels),
        lambda: by_sample(draft, channels, 2),
        lambda: by_sample(draft, channels, 2),
    )
    return own_norm(draft, build())


def activated(draft, value):
    return draft.choice(
        "F.relu({})",
        "{}",
        "F.relu({}, inplace=True)",
        "F.silu({})",
        "F.relu6({})",
        "F.leaky_relu({}, 0.2)",
        "F.gelu({})",
        "F.mish({})",
        "F.elu({}, 0.5, inplace=True)",
        "torch.tanh({})",
        "torch.sigmoid({})",
        "({}) / 1.0",
        "({}) * 0.7",
    ).format(value)


def normed(draft, x):
    conv, filters = convolution(draft, x)
    return f"{norm(draft, filters)}({conv}({x}))"


def layer(draft, x):
    draft.add("{y} = " + activated(draft, normed(draft, x)))


def block(draft, x):
    """Narrow and wide again, added to its input or to a shortcut."""
    channels, filters, stride = draft.channels(x), draft.choice(draft.channels(x), 16), draft.choice(1, 1, 2)

    def unit(value, *sizes):
        return f"{norm(draft, sizes[1])}({draft.module(nn.Conv2d(*sizes, bias=False))}({value}))"

    main = unit(f"F.relu({unit(x, channels, 6, 1, stride)})", 6, filters, 1)
    other = x if (filters, stride) == (channels, 1) else unit(x, channels, filters, 1, stride)
    draft.add("{y} = " + activated(draft, " + ".join((main, other)[:: draft.choice(1, -1)])))


def projected(draft, x):
    """A norm that only a 1×1 layer reads, as in DenseNet and the mobile networks."""
    channels = draft.channels(x)
    value = activated(draft, f"{own_norm(draft, nn.BatchNorm2d(channels))}({x})")
    if draft.choice(False, True):
        value = f"{draft.module(SqueezeExcitation(channels, 3, nn.SiLU))}({value})"
    value = f"{draft.module(nn.Conv2d(channels, channels, 1, bias=draft.choice(False, True)))}({value})"
    value = draft.choice(lambda: f"{norm(draft, channels)}({value})", lambda: value)()
    draft.add("{y} = " + value + draft.choice("", f" + {x}"))


def learned(draft, x):
    """A PReLU after a norm, and now and then another after an add."""

    def prelu(value):
        module = nn.PReLU(draft.choice(1, draft.channels(x)))
        nn.init.uniform_(module.weight, -0.5, 0.5)
        return f"{draft.module(module.requires_grad_(draft.choice(True, True, False)))}({value})"

    value = prelu(f"{norm(draft, draft.channels(x))}({x})")
    draft.add("{y} = " + (prelu(f"{value} + {draft.pick(like=x)}") if draft.choice(False, True) else value))


def dropped(draft, x):
    """Channels drop before the activation or after it."""
    options = draft.choice("0.25", "0.5, inplace=True")
    before, after = draft.choice((True, False), (False, True), (True, True))
    value = f"F.dropout2d({activated(draft, normed(draft, x)) if before else normed(draft, x)}, {options})"
    draft.add("{y} = " + (activated(draft, value) if after else value))


def residual(draft, x):
    """Another map is added to a norm's output, and now and then is changed afterwards."""
    z = draft.pick(like=x)
    draft.add("{y} = " + activated(draft, f"{norm(draft, draft.channels(x))}({x}) + {z}"))
    if draft.choice(False, True):
        draft.add(f"{draft.choice(z, x)}.mul_(0.5)")


def concatenated(draft, x):
    """Maps of x's size, among them earlier concatenations' parts and slices; most often a layer reads the result."""
    sides = draft.maps[x].shape[2:]
    alike = [name for name, found in draft.maps.items() if found.shape[2:] == sides]
    others = [draft.choice("{}", "{}", "{}[:, :8]").format(draft.choice(*alike)) for _ in range(draft.choice(1, 2, 0))]
    draft.add(f"{{y}} = torch.cat([{', '.join([*others, x][:: draft.choice(1, -1)])}], 1)")
    draft.choice(layer, layer, STEPS["norm"], STEPS["activation"])(draft, list(draft.maps)[-1])


def upsampled(draft, x):
    """By a factor, or to the size of another map, to which it may then be added."""
    mode, z = draft.choice("'nearest'", "'bilinear'", "'bilinear', align_corners=True"), draft.pick()
    draft.add(
        draft.choice(
            f"{{y}} = F.interpolate({x}[..., :4, :4], scale_factor=2.0, mode={mode})",
            f"{{y}} = F.interpolate({x}, {z}.shape[2:], mode={mode})",
            f"{{y}} = F.interpolate({x}, {z}.shape[2:], mode={mode}) + {z}",
        )
    )


def enlarged(draft, x):
    channels, bias = draft.channels(x), draft.choice(True, False)
    small, layer = draft.choice(
        (x, nn.ConvTranspose2d(channels, 8, 3, 1, 1, bias=bias)),
        (f"F.adaptive_avg_pool2d({x}, (3, 2))", nn.ConvTranspose2d(channels, 8, (2, 3), (2, 3), bias=bias)),
        (f"F.interpolate({x}[..., :3, :4], scale_factor=2.0)", nn.Conv2d(channels, 8, 3, 1, 1, bias=bias)),
    )
    value = f"{draft.module(layer)}({small})"
    draft.add("{y} = " + activated(draft, f"{norm(draft, 8)}({value})" if draft.choice(False, True) else value))


def conditioned(draft, x):
    """A number for each channel of a sample is added before a norm, or scales and shifts after it."""
    conv, filters = convolution(draft, x)

    def vector():
        z = draft.pick()
        return f"{draft.module(nn.Linear(draft.channels(z), filters))}({z}.mean((2, 3)))[:, :, None, None]"

    value = f"{conv}({x}) + {vector()}" if draft.choice(True, False) else f"{conv}({x})"
    value = (
        f"{norm(draft, filters) if draft.choice(0, 0, 1) else own_norm(draft, by_sample(draft, filters, 2))}({value})"
    )
    value += f" * (1 + {vector()})" * draft.choice(True, False) + f" + {vector()}" * draft.choice(True, False)
    draft.add("{y} = " + activated(draft, value))


class Scale(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(shape) + 0.5)

    def forward(self, x):
        return self.weight * x


def permuted(draft, x):
    """Layers on the last axis, as in ConvNeXt."""
    conv, channels = convolution(draft, x)
    value = f"{own_norm(draft, nn.LayerNorm(channels))}({draft.choice(f'{conv}({x})', x)}.permute(0, 2, 3, 1))"
    for _ in range(draft.choice(0, 1, 2)):
        value = draft.choice("{}", "F.gelu({})", "F.relu({}, inplace=True)", "{}.flip(1)").format(value)
        value = f"{draft.module(nn.Linear(channels, channels, draft.choice(True, False)))}({value})"
    before, after = (draft.module(Scale(channels, *ones)) for ones in ((), (1, 1)))
    value = draft.choice(
        "{}" + ".permute(0, 3, 1, 2)", before + "({}).permute(0, 3, 1, 2)", after + "({}.permute(0, 3, 1, 2))"
    ).format(value)
    draft.add("{y} = " + draft.choice(value, f"{value} + {x}"))


def in_other_ranks(draft, x):
    """The map as a line or as a volume, through a layer and perhaps a pool and an upsampling."""
    axes, taps, channels = draft.choice(1, 3), draft.choice(1, 3), draft.channels(x)
    conv = getattr(nn, f"Conv{axes}d")(channels, channels, taps, padding=taps // 2, groups=draft.choice(1, 1, channels))
    kind = draft.choice(by_sample(draft, channels, axes), getattr(nn, f"BatchNorm{axes}d")(channels))
    seen = f"{x}.flatten(2)" if axes == 1 else draft.choice(f"{x}.unflatten(2, (2, -1))", f"{x}[:, :, None]")
    value = activated(draft, f"{own_norm(draft, kind)}({draft.module(conv)}({seen}))")
    if draft.choice(False, True):
        pooled = f"F.{draft.choice('max', 'avg')}_pool{axes}d({value}, 2)"
        mode = draft.choice("nearest", "linear" if axes == 1 else "trilinear")
        value = f"F.interpolate({pooled}, {seen}.shape[2:], mode='{mode}')"
    draft.add(f"{{y}} = ({value}{draft.choice('', f' + {seen}')}).reshape({x}.shape)")


def with_another(template):
    return lambda draft, x: draft.add(template.replace("{x}", x).replace("{z}", draft.pick(like=x)))


def alone(*templates):
    return lambda draft, x: draft.add(draft.choice(*templates).replace("{x}", x))


def by_module(build):
    return lambda draft, x: draft.add(f"{{y}} = {draft.module(build(draft.channels(x)))}({x})")


STEPS = {
    "layer": layer,
    "block": block,
    "projected": projected,
    "residual": residual,
    "convolution": lambda draft, x: draft.add("{y} = " + activated(draft, f"{convolution(draft, x)[0]}({x})")),
    "transposed": enlarged,
    "norm": lambda draft, x: draft.add(f"{{y}} = {norm(draft, draft.channels(x))}({x})"),
    "activation": lambda draft, x: draft.add("{y} = " + activated(draft, x)),
    "without gradients": lambda draft, x: draft.add(f"with torch.no_grad():\n    {{y}} = {normed(draft, x)}"),
    "add": with_another("{y} = {x} + {z}"),
    "add in place": with_another("{x} += {z}"),
    "multiply": with_another("{y} = {x} * {z}.sigmoid()"),
    "concatenate": concatenated,
    "pool": alone(
        "{y} = F.max_pool2d({x}, 2)",
        "{y} = F.max_pool2d({x}, 3, 2, 1)",
        "{y} = F.max_pool2d({x}, 3, 1, 1)",
        "{y} = F.avg_pool2d({x}, 2, ceil_mode=True)",
        "{y} = F.avg_pool2d({x}, 2, 1)",
        "{y} = F.adaptive_avg_pool2d({x}, (4, 3))",
    ),
    "upsample": upsampled,
    "slice": alone(
        "{y} = {x}.chunk(2, 1)[-1]", "{y} = {x}[:, 8:]", "{y} = {x}[:, :8]", "{y} = {x}[:, :, 1:]", "{y} = {x}[:, ::2]"
    ),
    "view": alone(
        "{y} = {x}.transpose(2, 3)", "{y} = {x}.flatten(2).unflatten(2, {x}.shape[2:])", "{y} = {x}.contiguous()"
    ),
    "write": alone("{x}.mul_(0.5)", "{x}[:, :1] = 0.25", "{x}.flatten(1)[:, :3] = 0.5", "{x}.relu_()"),
    "detach": alone("{y} = {x}.detach()"),
    "random": alone("{y} = F.dropout({x}, 0.25)", "{y} = F.dropout2d({x}, 0.25)"),
    "prelu": learned,
    "conditioned": conditioned,
    "permuted": permuted,
    "other ranks": in_other_ranks,
    "channel dropout": dropped,
    "drop-path": by_module(lambda channels: StochasticDepth(0.25, "row")),
    "gate": by_module(lambda channels: SqueezeExcitation(channels, 4, nn.SiLU)),
    "loss": with_another("{y} = F.cross_entropy({x}, {z}.detach().softmax(1), reduction='none')[:, None]"),
    "function": alone("{y} = Flattening.apply({x})"),
    "graph break": alone("torch._dynamo.graph_break()", "{y} = {x} if {x}.sum() > -1e9 else -{x}"),
}
_OFTEN = ["layer"] * 6 + ["block"] * 3 + ["add", "concatenate"] * 2 + ["residual", "conditioned", "other ranks"]


class Program:
    def __init__(self, source, layers, shapes, layout):
        self.source, self.layers, self.shapes, self.layout = source, layers, shapes, layout

    def __repr__(self):
        modes = {
            name: (child.training, [p.requires_grad for p in child.parameters()])
            for name, child in self.layers.named_children()
        }
        return f"\n{self.source}\n{self.layers}\n{modes}\n{self.shapes} {self.layout}"

    def model(self):
        names = dict(NAMES)
        exec(compile(self.source, "<program>", "exec"), names)
        model = type("Program", (nn.Module,), {"forward": names["forward"]})()
        model._modules.update(copy.deepcopy(self.layers)._modules)
        return model


@st.composite
def programs(draw, most_steps):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = (draw(st.sampled_from([3, 2])), draw(st.sampled_from([8, 3])), 6, draw(st.sampled_from([6, 5])))
    shapes, layout = (
        [shape] * draw(st.integers(1, 2)),
        draw(st.sampled_from([torch.contiguous_format, torch.channels_last])),
    )
    draft = Draft(draw, [torch.randn(each, dtype=torch.float64).contiguous(memory_format=layout) for each in shapes])
    layer(draft, "x0")
    for _ in range(draw(st.sampled_from(range(1, most_steps)))):
        STEPS[draft.choice(*_OFTEN, *STEPS)](draft, draft.pick())
    outputs = dict.fromkeys(
        [list(draft.maps)[-1], *(draft.choice(*draft.maps) for _ in range(draw(st.integers(0, 2))))]
    )
    body = textwrap.indent("\n".join([*draft.lines, f"return [{', '.join(outputs)}]"]), "    ")
    arguments = ", ".join(f"x{index}" for index in range(len(shapes)))
    return Program(f"def forward(self, {arguments}):\n{body}", draft.model, shapes, layout)
