"""Deciding where each piece of a chain's work rides. Sizes may be symbolic: nothing is built."""

from dataclasses import replace

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from convweld.ops.batch_norm import passes as norm_passes
from convweld.ops.batch_norm.problem import ZEROING, Activation
from convweld.ops.common.sizes import is_dense
from convweld.ops.common.tensors import FLOATS, compute_dtype
from convweld.ops.conv.problem import is_stem
from convweld.ops.depthwise.passes import joins_gradients
from convweld.ops.fold.configs import pairs
from convweld.ops.fold.passes import folds
from convweld.ops.fold.problem import FoldProblem
from convweld.ops.gate import passes as gate_passes
from convweld.ops.gate.problem import GateProblem
from convweld.ops.unit.problem import ChainProblem, LayerFacts, Step, check
from convweld.runtime.device import describe, triton_refusals
from convweld.runtime.errors import BackendError

# The last two stand for plain tensors while torch.compile traces.
_OWN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def _unsupported(problem: ChainProblem, steps: list[Step]) -> str | None:
    last, z, scale = steps[len(problem.pattern.acts) - 1].norm, problem.z, problem.sample_scale
    if z and tuple(steps[-1].norm.shape if problem.pattern.shortcut else z.shape) != last.shape:
        return "the add broadcasts"
    if z and z.dtype not in FLOATS:
        return f"no kernel for {z.dtype}"
    if scale and (scale.shape != (last.shape[0], 1, 1, 1) or scale.strides[0] != 1):
        return "the scale is not one number a sample"
    for layer in problem.layers:
        tensors = [tensor for tensor in (layer.weight, layer.bias, *layer.norm, *(layer.gate or ())[:4]) if tensor]
        if any(tensor.kind not in _OWN_TENSORS for tensor in tensors):
            return "a weight is a tensor subclass"
        if any(tensor.device != problem.x.device for tensor in tensors):
            return "a tensor is on another device"
        if any(len(tensor.shape) == 1 and tensor.shape[0] > 1 and tensor.strides != (1,) for tensor in tensors):
            return "a per-channel vector is strided"
        if bool(layer.norm[2]) != bool(layer.norm[3]):
            return "the norm has one running statistic without the other"
    return None


def _connect(problem: ChainProblem, steps: list[Step]) -> list[Step]:
    """Give the last layer its add, and let each earlier one write the dtype that the next one takes."""
    pattern, last = problem.pattern, len(problem.pattern.acts) - 1
    steps = list(steps)
    for index in range(last):
        if following := steps[index + 1].conv:
            steps[index] = steps[index]._replace(norm=replace(steps[index].norm, out_dtype=following.dtype))
    norm = steps[last].norm
    tail, out_dtype = norm.tail._replace(scaled=problem.sample_scale is not None), norm.out_dtype
    if problem.z:
        added = steps[-1].norm.out_dtype if pattern.shortcut else problem.z.dtype
        # A frozen shortcut that needs no gradient is finished in its own epilogue, and then is a plain residual.
        normed = pattern.shortcut and (problem.differentiable or problem.layers[-1].batch_statistics)
        residual = steps[-1].norm.dtype if normed else added
        tail = tail._replace(residual=residual, residual_normed=normed, after=pattern.after)
        out_dtype = out_dtype if pattern.adds_in_place else torch.promote_types(out_dtype, added)
    steps[last] = steps[last]._replace(norm=replace(norm, tail=tail, out_dtype=out_dtype))
    return steps


def _sharer(problem: ChainProblem, steps: list[Step]) -> int | None:
    """If z is x: the layer whose data gradient can be added onto the other path's."""
    first, last = steps[0].conv, steps[-1].conv
    if not problem.z_is_x or first is None or is_stem(first):
        return None
    if problem.pattern.shortcut:
        return len(steps) - 1 if last and not is_stem(last) and not last.is_depthwise else None
    same_dtypes = problem.x.dtype == compute_dtype(problem.x.dtype, problem.autocast) == steps[-1].norm.out_dtype
    return 0 if same_dtypes and not first.is_depthwise else None


def _folded(step: Step, facts: LayerFacts, named: str | None) -> Step:
    """The step with its convolution folded into its norm, where that serves."""
    # Frozen and with no gradient wanted, any convolution's epilogue does as much.
    if step.conv is None or facts.shared or facts.gate or not (facts.batch_statistics or step.norm.differentiable):
        return step
    tail = step.norm.tail
    # With nothing added, the activation is the one that the mask is kept for.
    norm = step.norm if tail.residual else replace(step.norm, tail=tail._replace(act=Activation(), after=tail.act))
    return Step(step.conv, norm, True) if folds(FoldProblem(step.conv, norm, facts.batch_statistics), named) else step


def _gate_fits(problem: ChainProblem, facts: LayerFacts, step: Step) -> bool:
    reduce, reduce_bias, expand, expand_bias = tensors = facts.gate[:4]
    channels, hidden, dtype = step.norm.channels, reduce.shape[0], compute_dtype(step.norm.out_dtype, problem.autocast)
    for weight, bias, shape in (reduce, reduce_bias, (hidden, channels)), (expand, expand_bias, (channels, hidden)):
        if tuple(weight.shape) != (*shape, 1, 1) or (bias and tuple(bias.shape) != shape[:1]):
            return False
        row_major = 1 in shape or weight.strides[1] == 1
        if not (hidden and row_major and is_dense(weight.shape, weight.strides)):
            return False
    same_dtypes = all(compute_dtype(tensor.dtype, problem.autocast) == dtype for tensor in tensors if tensor)
    return same_dtypes and torch.promote_types(dtype, step.norm.out_dtype) == step.norm.out_dtype


def _gated(problem: ChainProblem, step: Step, facts: LayerFacts) -> Step:
    if not facts.gate:
        return step
    rounds = problem.tf32 or compute_dtype(step.norm.out_dtype, problem.autocast).itemsize == 2
    tf32 = rounds and step.norm.device.kind == "cuda"
    gate = facts.gate
    return step._replace(gate=GateProblem(step.norm, gate.reduce_weight.shape[0], gate.act, gate.squash, tf32))


def _with_folded_shortcut(problem: ChainProblem, steps: list[Step], named: str | None) -> list[Step]:
    main, shortcut = steps[-2], _folded(steps[-1], problem.layers[-1], named)
    if not (main.conv and main.folded and main.norm.tail.residual_normed and shortcut.conv and shortcut.folded):
        return steps
    paired = pairs(FoldProblem(main.conv, main.norm, False), FoldProblem(shortcut.conv, shortcut.norm, False))
    return [*steps[:-1], shortcut] if paired else steps


def _across_layers(steps: list[Step], main: int, named: str | None) -> list[Step]:
    """Backward's work that moves from a layer to its neighbour."""
    steps = [step._replace(joined=True) if step.conv and joins_gradients(step.conv, named) else step for step in steps]
    for index in range(1, main):
        earlier, step = steps[index - 1 : index + 1]
        if earlier.folded and step.joined and earlier.norm.tail.after.name in ZEROING:
            steps[index - 1] = earlier._replace(masked_by_next=True)
        # A bottleneck's narrow maps are a ninth of what it keeps, and writing one again is a hundredth of its traffic.
        narrow = 2 * earlier.norm.channels <= steps[main - 1].norm.channels
        if narrow and step.conv and not (earlier.folded or earlier.gate or step.folded or step.joined):
            steps[index] = step._replace(remakes_input=not (is_stem(step.conv) or step.conv.is_depthwise))
    return steps


def decide(problem: ChainProblem, named: str | None) -> list[Step] | str:
    """Each layer's problems, or why the reference has to run the chain."""
    pattern, device = problem.pattern, describe(problem.x.device)
    steps = check(problem, device)
    if named == "triton" and (reasons := triton_refusals(device, named=True)):
        raise BackendError(f"the triton back end cannot run a unit: {'; '.join(reasons)}")
    if reason := _unsupported(problem, steps):
        return reason
    if not all(_gate_fits(problem, *pair) for pair in zip(problem.layers, steps, strict=True) if pair[0].gate):
        return "the gate's weights are strided, or do not fit the map"
    steps = [_gated(problem, *pair) for pair in zip(_connect(problem, steps), problem.layers, strict=True)]
    for step in steps:
        if (reason := norm_passes.why_reference(step.norm, named)) is not None:
            return reason
        if step.gate and (reasons := gate_passes.KERNEL.refusals(step.gate, named=named is not None)):
            return "; ".join(reasons)
    if (sharer := _sharer(problem, steps)) is not None and (conv := steps[sharer].conv):
        # With nothing after the add, the residual's gradient is the incoming one, which belongs to the caller.
        overwrites = pattern.shortcut or pattern.after.name != "none"
        steps[sharer] = steps[sharer]._replace(conv=replace(conv, accumulates=True, overwrites=overwrites))
    main = len(pattern.acts)
    steps[:main] = [_folded(step, facts, named) for step, facts in zip(steps[:main], problem.layers, strict=False)]
    if pattern.shortcut:
        steps = _with_folded_shortcut(problem, steps, named)
    return _across_layers(steps, main, named) if problem.differentiable else steps
