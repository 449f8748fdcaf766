"""A chain under torch.compile: two operators that run the same plans as eager calls.

Operators take tensors and plain values, so a chain's settings travel as a literal string. Forward returns only what is
new and of a size that follows from the shapes; backward prepares the convolutions' operands again.
"""

import ast
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import STATISTICS, Activation, MaxPool, Norm
from convweld.ops.common.library import tf32_allowed
from convweld.ops.common.tensors import CHANNELS_LAST, autocast_dtype, empty_nhwc, is_channels_last, nhwc
from convweld.ops.gate.problem import Gate
from convweld.ops.unit import reference
from convweld.ops.unit.ahead import plan_and_compile
from convweld.ops.unit.autograd import input_of, run_backward, run_forward
from convweld.ops.unit.chain import Layer, Pattern, Window
from convweld.ops.unit.forward import Kept, unflatten
from convweld.ops.unit.plan import ChainPlan
from convweld.ops.unit.problem import ChainProblem, Step, facts, layer_facts
from convweld.ops.unit.steps import decide
from convweld.runtime import plans
from convweld.runtime.context import state


class _Settings(NamedTuple):
    pattern: Any
    layers: Any  # each one's window, its gate's activations, batch_statistics, momentum, eps and promotes
    present: Any  # which of each layer's tensors exist: its parameters, then its norm's three buffers
    z_is_x: bool
    autocast: str | None
    tf32: bool
    differentiable: bool
    backend: str | None


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> _Settings:
    settings = _Settings(*ast.literal_eval(text))
    acts, shortcut, after, pool, *flags = settings.pattern
    pattern = Pattern(
        tuple(Activation(*act) for act in acts), shortcut, Activation(*after), pool and MaxPool(*pool), *flags
    )
    return settings._replace(pattern=pattern)


def _layers(settings: _Settings, parameters: Sequence[Tensor], frozen: Any, advanced: Any) -> list[Layer]:
    """Deal the lists out again: parameters, and running statistics that are only read or also advanced."""
    parameters, frozen, advanced, layers = iter(parameters), iter(frozen), iter(advanced), []  # type: ignore[assignment]
    for (window, acts, batch_statistics, *rest), present in zip(settings.layers, settings.present, strict=True):
        sources: list[Any] = [parameters] * (len(present) - 3) + [advanced if batch_statistics else frozen] * 3
        tensors = [next(source) if exists else None for source, exists in zip(sources, present, strict=True)]
        norm = Norm._make([*tensors[2:4], *tensors[-3:], batch_statistics, *rest, None])
        gate = acts and Gate._make([*tensors[4:8], *(Activation(*act) for act in acts)])
        layers.append(Layer(tensors[0], tensors[1], window and Window(*window), norm, gate))
    return layers


def _returned(step: Step, inner: bool, batch_statistics: bool) -> dict[str, tuple[Any, torch.dtype]]:
    """The shapes and dtypes of those fields of a layer's `Kept` that forward returns."""
    conv, norm, tail = step.conv, step.norm, step.norm.tail
    forms: dict[str, tuple[Any, torch.dtype]] = {"statistics": ((STATISTICS, norm.channels), torch.float32)}
    if conv and inner and not step.remakes_input:
        forms["x"] = conv.input, conv.dtype
    if conv and not step.folded:
        forms["y"] = norm.shape, norm.dtype
    if tail.after.name != "none" and not step.masked_by_next if step.folded else tail.keeps_mask:
        forms["mask"] = norm.mask_shape, torch.uint8
    if tail.pool:
        forms |= {"mask": (norm.output, torch.uint8), "extra": (norm.output, norm.dtype)}
    if conv and step.folded and batch_statistics:
        forms["extra"] = (norm.channels + 1, conv.weight[1]), torch.float32
    if step.gate:
        forms["extra"] = (norm.shape[0], step.gate.table.pitch), torch.float32
    return forms


def _all_returned(steps: Sequence[Step], problem: ChainProblem) -> list[dict[str, tuple[Any, torch.dtype]]]:
    return [
        _returned(step, 0 < index < len(problem.pattern.acts), problem.layers[index].batch_statistics)
        for index, step in enumerate(steps if problem.differentiable else ())
    ]


def _problem(
    settings: _Settings, layers: list[Layer], x: Tensor, z: Tensor | None, scale: Tensor | None
) -> ChainProblem:
    tensors = (layer_facts(layers), facts(x), facts(z), settings.z_is_x, facts(scale))
    autocast = getattr(torch, settings.autocast) if settings.autocast else None
    return ChainProblem(settings.pattern, *tensors, autocast, settings.tf32, settings.differentiable)


@torch.library.custom_op("convweld::chain", mutates_args=())
def chain(
    text: str,
    x: Tensor,
    z: Tensor | None,
    scale: Tensor | None,
    parameters: list[Tensor],
    frozen: list[Tensor],
    advanced: list[Tensor],
) -> list[Tensor]:
    """The output; new values for `advanced`, since an operator that returns a list may change nothing; then what
    each layer keeps."""
    settings, given, advanced = _parse(text), advanced, [torch.empty_like(tensor) for tensor in advanced]
    for dtype in {tensor.dtype for tensor in given}:
        targets, sources = ([tensor for tensor in each if tensor.dtype == dtype] for each in (advanced, given))
        torch._foreach_copy_(targets, sources)
    layers, z = _layers(settings, parameters, frozen, advanced), x if settings.z_is_x else z
    plan = plans.cache.get(plan_and_compile, _problem(settings, layers, x, z, scale), settings.backend)
    out, *fields = run_forward(plan, layers, x, z, scale)
    state.context.note(*plan.calls)
    found = [out, *advanced]
    returned = _all_returned([layer.step for layer in plan.layers], plan.problem)
    for layer, kept, forms in zip(plan.layers, unflatten(fields), returned, strict=False):
        found += [nhwc(input_of(layer, kept), kept.x.dtype) if name == "x" else getattr(kept, name) for name in forms]
    return found


@chain.register_fake
def _(text: str, x: Tensor, z: Tensor | None, scale: Tensor | None, *lists: Any) -> list[Tensor]:
    settings = _parse(text)
    problem = _problem(settings, _layers(settings, *lists), x, x if settings.z_is_x else z, scale)
    steps = decide(problem, settings.backend)
    assert not isinstance(steps, str)
    last = steps[len(settings.pattern.acts) - 1].norm
    found = [empty_nhwc(last.output, last.out_dtype, x.device), *map(torch.empty_like, lists[2])]
    for shape, dtype in (form for forms in _all_returned(steps, problem) for form in forms.values()):
        found.append(empty_nhwc(shape, dtype, x.device) if len(shape) == 4 else x.new_empty(shape, dtype=dtype))
    return found


def _kept(plan: ChainPlan, layers: list[Layer], x: Tensor, z: Any, scale: Any, saved: Iterator[Tensor]) -> list[Any]:
    kept, last = [], len(plan.main) - 1
    for index, forms in enumerate(_all_returned([layer.step for layer in plan.layers], plan.problem)):
        layer, weight = plan.layers[index], layers[index].weight
        fields: dict[str, Any] = {"x": None, "w": None, "y": None} | {name: next(saved) for name in forms}
        source = x if index == 0 else z if index > last else fields["x"]
        if layer.conv is None or weight is None:
            fields["y"] = nhwc(source, source.dtype)
        else:
            fields["x"], fields["w"] = layer.conv.prepare(source, weight)
        kept.append(Kept(**fields, sample_scale=scale if layer.step.norm.tail.scaled else None))
    if not plan.main[last].fold and plan.main[last].step.norm.tail.rereads_residual:
        kept[last] = kept[last]._replace(residual=kept[-1].y if plan.shortcut else nhwc(z, z.dtype))
    return list(itertools.chain(*kept))


def _blank_gradients(x: Tensor, z: Tensor | None, parameters: list[Tensor], needed: list[bool]) -> list[Tensor]:
    maps = [tensor for tensor, wanted in zip((x, z), needed, strict=False) if wanted and tensor is not None]
    found = [empty_nhwc(tensor.shape, tensor.dtype, tensor.device) for tensor in maps]  # type: ignore[arg-type]
    return found + [torch.empty_like(tensor) for tensor, wanted in zip(parameters, needed[2:], strict=True) if wanted]


@torch.library.custom_op("convweld::chain_backward", mutates_args=())
def chain_backward(
    text: str,
    gradient: Tensor,
    x: Tensor,
    z: Tensor | None,
    scale: Tensor | None,
    parameters: list[Tensor],
    saved: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """The gradients that `needed` asks for among x, z and the parameters."""
    settings = _parse(text)
    # Backward reads no running statistic. Any vector of the right size lets it plan.
    bare = settings._replace(present=[(*present[:-3], False, False, False) for present in settings.present])
    layers = _layers(bare, parameters, (), ())
    for index, layer in enumerate(layers):
        vector = x.new_empty(x.shape[1] if layer.weight is None else layer.weight.shape[0], dtype=torch.float32)
        layers[index] = layer._replace(norm=layer.norm._replace(running_mean=vector, running_var=vector))
    z = x if settings.z_is_x else z
    plan = plans.cache.get(plan_and_compile, _problem(settings, layers, x, z, scale), settings.backend)
    flags = iter(needed[2:])
    wanted = (
        needed[0],
        needed[settings.z_is_x is False],
        *(exists and next(flags) for present in bare.present for exists in present[:-3]),
    )
    kept = _kept(plan, layers, x, z, scale, iter(saved))
    at_x, at_z, *at_parameters = run_backward(plan, layers, kept, gradient, wanted, state.context)
    if settings.z_is_x and at_x is not None and at_z is not None:
        at_x, at_z = at_x + at_z, None
    elif at_z is gradient:
        at_z = at_z.clone()
    maps = [nhwc(found, like.dtype) for found, like in ((at_x, x), (at_z, z)) if found is not None and like is not None]
    return maps + [found for found in at_parameters if found is not None]


@chain_backward.register_fake
def _(
    text: str, gradient: Tensor, x: Tensor, z: Any, scale: Any, parameters: Any, saved: Any, needed: Any
) -> list[Tensor]:
    return _blank_gradients(x, z, parameters, needed)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, z: Tensor | None, *parameters: Tensor) -> Tensor:
        ctx.text, scale, frozen, advanced = call
        out, *saved = chain(ctx.text, x, z, scale, list(parameters), frozen, advanced)
        for running, new in zip(advanced, saved, strict=False):
            running.copy_(new)
        ctx.save_for_backward(x, z, scale, *parameters, *saved[len(advanced) :])
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed, (x, z, scale, *rest) = list(ctx.needs_input_grad[1:]), ctx.saved_tensors
        count = len(needed) - 2
        found = iter(chain_backward(ctx.text, gradient, x, z, scale, rest[:count], rest[count:], needed))
        return None, *(next(found) if wanted else None for wanted in needed)


def _literal(value: Any) -> Any:
    """Plain tuples and numbers. A float that the compiler made symbolic is fixed here, with a guard."""
    if isinstance(value, tuple | list):
        return tuple(map(_literal, value))
    return (
        float(value) if isinstance(value, torch.SymFloat) else int(value) if isinstance(value, torch.SymInt) else value
    )


@torch.compiler.allow_in_graph
def _in_graph(
    pattern: Any, rates: Any, tensors: Any, x: Tensor, z: Any, scale: Tensor | None, backend: str | None
) -> Tensor:
    """Runs as plain Python, on fake tensors, when the graph is traced for autograd."""
    parameters = [tensor for layer in tensors for tensor in layer[:-3] if tensor is not None]
    frozen: list[Tensor] = []
    advanced: list[Tensor] = []
    for layer, (_, _, batch_statistics, *_) in zip(tensors, rates, strict=True):
        (advanced if batch_statistics else frozen).extend(tensor for tensor in layer[-3:] if tensor is not None)
    inputs = [x, *([z] if isinstance(z, Tensor) else []), *parameters]
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    autocast = autocast_dtype(x.device.type)
    present = [[tensor is not None for tensor in layer] for layer in tensors]
    context = (autocast and str(autocast).removeprefix("torch."), tf32_allowed(), differentiable, backend)
    text = repr(_literal((pattern, rates, present, z is x, *context)))
    settings = _parse(text)
    layers = _layers(settings, parameters, frozen, advanced)
    takes_z = z is None or isinstance(z, Tensor)
    if not takes_z or isinstance(decide(_problem(settings, layers, x, z, scale), backend), str):
        x = x.contiguous(memory_format=CHANNELS_LAST) if settings.pattern.channels_last else x
        return reference.run(settings.pattern, layers, x, z, scale)
    out = _Node.apply((text, scale, frozen, advanced), x, None if z is x else z, *parameters)
    return out if settings.pattern.channels_last or is_channels_last(x) else out.contiguous()


def run_compiled(pattern: Pattern, layers: Sequence[Layer], x: Tensor, z: Any, scale: Tensor | None) -> Tensor:
    """Traced by Dynamo, which passes on only plain containers."""
    acts, pool = [tuple(act) for act in pattern.acts], None if pattern.pool is None else tuple(pattern.pool)
    plain = (acts, pattern.shortcut, tuple(pattern.after), pool, pattern.adds_in_place, pattern.channels_last)
    rates, tensors = [], []
    for weight, bias, window, norm, gate in layers:
        gate_acts = None if gate is None else (tuple(gate.act), tuple(gate.squash))
        rates.append((None if window is None else tuple(window), gate_acts, *norm[5:9]))
        tensors.append((weight, bias, *norm[:2], *(() if gate is None else gate[:4]), *norm[2:5]))
    return _in_graph(plain, rates, tensors, x, z, scale, state.context.backend)
