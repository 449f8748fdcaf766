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
from convweld.ops.common.sizes import ceil_div
from convweld.ops.common.tensors import CHANNELS_LAST, autocast_dtype, empty_nhwc, is_channels_last, nhwc
from convweld.ops.unit import launch, reference
from convweld.ops.unit.ahead import plan_and_compile
from convweld.ops.unit.autograd import input_of, run_backward, run_forward
from convweld.ops.unit.chain import Layer, Pattern, Window
from convweld.ops.unit.plan import decide
from convweld.ops.unit.problem import ChainProblem, facts, layer_facts
from convweld.runtime import plans
from convweld.runtime.context import state


class _Settings(NamedTuple):
    pattern: Any
    layers: Any  # each one's window, batch_statistics, momentum, eps and promotes
    present: Any  # which of each layer's seven tensors exist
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
    for (window, batch_statistics, *rest), present in zip(settings.layers, settings.present, strict=True):
        sources: list[Any] = [parameters] * 4 + [advanced if batch_statistics else frozen] * 3
        weight, bias, *norm = (
            next(source) if exists else None for source, exists in zip(sources, present, strict=True)
        )
        layers.append(
            Layer(weight, bias, window and Window(*window), Norm._make([*norm, batch_statistics, *rest, None]))
        )
    return layers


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
    """The output; new values for `advanced`, since an operator that returns a list may change nothing; then for each
    layer whichever it has of an input made in the chain, y, statistics, mask and extra."""
    settings, given, advanced = _parse(text), advanced, [torch.empty_like(tensor) for tensor in advanced]
    for dtype in {tensor.dtype for tensor in given}:
        targets, sources = ([tensor for tensor in each if tensor.dtype == dtype] for each in (advanced, given))
        torch._foreach_copy_(targets, sources)
    layers, z = _layers(settings, parameters, frozen, advanced), x if settings.z_is_x else z
    plan = plans.cache.get(plan_and_compile, _problem(settings, layers, x, z, scale), settings.backend)
    out, *fields = run_forward(plan, layers, x, z, scale)
    state.context.note(*plan.calls)
    found = [out, *advanced]
    for index, kept in enumerate(launch.unflatten(fields)):
        source = nhwc(input_of(plan.main[index], kept), kept.x.dtype) if 0 < index < len(plan.main) else None
        y = None if kept.x is None else kept.y
        found += [tensor for tensor in (source, y, kept.statistics, kept.mask, kept.extra) if tensor is not None]
    return found


@chain.register_fake
def _(text: str, x: Tensor, z: Tensor | None, scale: Tensor | None, *lists: Any) -> list[Tensor]:
    settings = _parse(text)
    layers, last = _layers(settings, *lists), len(settings.pattern.acts) - 1
    steps = decide(_problem(settings, layers, x, x if settings.z_is_x else z, scale), settings.backend)
    assert not isinstance(steps, str)
    found = [
        empty_nhwc(steps[last].norm.output, steps[last].norm.out_dtype, x.device),
        *map(torch.empty_like, lists[2]),
    ]
    for index, (conv, norm, folded) in enumerate(steps if settings.differentiable else ()):
        if conv and 0 < index <= last:
            found.append(empty_nhwc(conv.input, conv.dtype, x.device))
        if conv and not folded:
            found.append(empty_nhwc(norm.shape, norm.dtype, x.device))
        found.append(x.new_empty((STATISTICS, norm.channels), dtype=torch.float32))
        if norm.tail.after.name != "none" if folded else norm.tail.keeps_mask:
            found.append(x.new_empty((norm.rows, ceil_div(norm.channels, 8)), dtype=torch.uint8))
        if norm.tail.pool:
            found += [empty_nhwc(norm.output, dtype, x.device) for dtype in (torch.uint8, norm.dtype)]
        if conv and folded and layers[index].norm.batch_statistics:
            found.append(x.new_empty((norm.channels + 1, conv.weight[1]), dtype=torch.float32))
    return found


def _kept(plan: Any, layers: list[Layer], x: Tensor, z: Any, scale: Any, saved: Iterator[Tensor]) -> list[Any]:
    kept = []
    for index, layer_plan in enumerate((*plan.main, plan.shortcut)[: len(layers)]):
        tail, folded = layer_plan.forward.problem.tail, layer_plan.fold is not None
        source = x if index == 0 else z if index == len(plan.main) else next(saved)
        operands = layer_plan.conv.prepare(source, layers[index].weight) if layer_plan.conv else (None, None)
        y = None if folded else next(saved) if layer_plan.conv else nhwc(source, source.dtype)
        statistics = next(saved)
        mask = next(saved) if (tail.after.name != "none" if folded else tail.keeps_mask or tail.pool) else None
        extra = next(saved) if tail.pool or (folded and layers[index].norm.batch_statistics) else None
        kept.append(launch.Kept(*operands, y, statistics, mask, extra, None, scale if tail.scaled else None))  # type: ignore[call-arg]
    last = len(plan.main) - 1
    if not plan.main[last].fold and plan.main[last].forward.problem.tail.rereads_residual:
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
    vectors = [
        tensor[0]
        for tensor in saved
        if tensor.dim() == 2 and tensor.shape[0] == STATISTICS and tensor.is_floating_point()
    ]
    bare = settings._replace(present=[(*present[:4], False, False, False) for present in settings.present])
    layers = _layers(bare, parameters, (), ())
    for index, layer in enumerate(layers):
        channels = x.shape[1] if layer.weight is None else layer.weight.shape[0]
        vector = next(vector for vector in vectors if len(vector) == channels)
        layers[index] = layer._replace(norm=layer.norm._replace(running_mean=vector, running_var=vector))
    z = x if settings.z_is_x else z
    plan = plans.cache.get(plan_and_compile, _problem(settings, layers, x, z, scale), settings.backend)
    flags = iter(needed[2:])
    wanted = (
        needed[0],
        needed[settings.z_is_x is False],
        *(exists and next(flags) for present in bare.present for exists in present[:4]),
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
    parameters = [tensor for layer in tensors for tensor in layer[:4] if tensor is not None]
    frozen: list[Tensor] = []
    advanced: list[Tensor] = []
    for layer, (_, batch_statistics, *_) in zip(tensors, rates, strict=True):
        (advanced if batch_statistics else frozen).extend(tensor for tensor in layer[4:] if tensor is not None)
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
    rates = [(None if layer.window is None else tuple(layer.window), *layer.norm[5:9]) for layer in layers]
    tensors = [(layer.weight, layer.bias, *layer.norm[:5]) for layer in layers]
    return _in_graph(plain, rates, tensors, x, z, scale, state.context.backend)
