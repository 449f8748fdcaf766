"""One kind of call as two CUDA graphs, with the buffers that they read and write.

Backward is captured when it first comes, since only then is it known which outputs get a gradient. Until then the
recording holds the captured forward's autograd graph, whose saved tensors each replay fills anew.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from convweld.fusion.graphed.copies import CopiesOut, GradientCopies, repeats_elements
from convweld.fusion.graphed.survey import Inputs
from convweld.runtime import cuda_graphs, torch_compat
from convweld.runtime.context import Call, Context, entered, state
from convweld.runtime.cuda_graphs import Pool

Forward = Callable[..., Sequence[Any]]


class NotReplayableError(Exception):
    """Its message follows "its forward"."""


def modes(device: torch.device) -> tuple[bool, bool, torch.dtype]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _modes_kept(device: torch.device) -> Iterator[None]:
    """A capture that fails may leave a `with` block of the model's open. Casts that autocast cached lie in the pool."""
    (grad, autocast, dtype), depth = modes(device), _autocast_depth()
    try:
        yield
    finally:
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        torch.set_grad_enabled(grad)
        torch.set_autocast_enabled(device.type, autocast)
        torch.set_autocast_dtype(device.type, dtype)
        torch.clear_autocast_cache()


@contextmanager
def _unfilled() -> Iterator[None]:
    """In deterministic mode a new tensor is filled with NaN. A graph would do so again, over what was copied in."""
    setting: Any = torch.utils.deterministic
    fills, setting.fill_uninitialized_memory = setting.fill_uninitialized_memory, False
    try:
        yield
    finally:
        setting.fill_uninitialized_memory = fills


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _edges(outputs: Sequence[Tensor]) -> tuple[set[Any], set[tuple[Any, int]]]:
    """The autograd nodes behind the outputs, and all that they take gradients to."""
    nodes, edges, waiting = set[Any](), set[tuple[Any, int]](), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            edges.update(node.next_functions)
            waiting += [following for following, _ in node.next_functions]
    return nodes, edges


class Recording:
    def __init__(self, forward: Forward, inputs: Inputs, args: Sequence[Any], pool: Pool) -> None:
        """Nothing runs, and no argument changes."""
        self.forward, self.inputs, self.pool, self.device = forward, inputs, pool, inputs.device
        self.modes = modes(self.device)
        self.misses = 0  # of late, the backwards that its graph could not serve
        self.objection = ""  # why it should be used no more
        self._calls: list[Call] = []
        self._given = list(args)
        self._incoming: dict[int, Tensor] = {}
        self._by_dtype = defaultdict(list)
        for index in inputs.buffers if self.modes[0] else ():
            self._by_dtype[args[index].dtype].append(index)
        if any(repeats_elements(args[index]) for index in inputs.copied):
            raise NotReplayableError("is given a broadcast tensor")
        with _modes_kept(self.device), torch.inference_mode(False), torch.set_grad_enabled(self.modes[0]):
            # Aliases with versions and hooks of their own. They keep the memory that the graphs point at.
            for index in (*inputs.parameters, *inputs.buffers):
                self._given[index] = args[index].data.requires_grad_(args[index].requires_grad)
            with entered(state.context._replace(recordings=(self._calls,))):
                self._forward_graph = cuda_graphs.capture(pool, self.device, self._capture_forward)
        self._forward_calls = tuple(self._calls)
        self._check()
        self._targets = [(index, self._given[index].data) for index in inputs.copied]
        self._tensors = [index for index, output in enumerate(self._outputs) if isinstance(output, Tensor)]
        self._constants = [None if isinstance(output, Tensor) else output for output in self._outputs]
        self._copies = CopiesOut([*(self._outputs[index] for index in self._tensors), *self._before], self.device)
        self._read_autograd_graph()
        self._backward_graph: Any = None

    def _capture_forward(self) -> None:
        given = self._given
        with _unfilled():
            for index in self.inputs.copied:
                like = given[index]
                given[index] = like.new_empty_strided(like.shape, like.stride(), requires_grad=like.requires_grad)
        with torch.no_grad():
            self._before = [torch.cat([given[index].flatten() for index in each]) for each in self._by_dtype.values()]
        self._outputs = list(self.forward(*given))

    def _check(self) -> None:
        given, inputs = self._given, self.inputs
        places = (*inputs.parameters, *inputs.buffers, *inputs.copied)
        changed = set(compress(places, torch_compat.versions([given[index] for index in places])))
        if not changed.isdisjoint((*inputs.parameters, *inputs.copied)):
            raise NotReplayableError("changes an input or a parameter in place")
        self._advanced = [index for index in inputs.buffers if index in changed]
        outputs = [output for output in self._outputs if isinstance(output, Tensor)]
        made = [_memory(output) for output in outputs if output.numel()]
        shared = len(set(made)) < len(made) or any(_memory(each) in made for each in given if isinstance(each, Tensor))
        if shared or any(map(repeats_elements, outputs)):
            raise NotReplayableError("returns a view of an input or of another output, or a broadcast tensor")

    def _read_autograd_graph(self) -> None:
        outputs = {index: self._outputs[index] for index in self._tensors if self._outputs[index].requires_grad}
        nodes, edges = _edges(list(outputs.values()))
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        saved = {_memory(tensor) for node in nodes for tensor in torch_compat.saved_by(node)}
        feeding = [index for index, output in outputs.items() if (output.grad_fn, output.output_nr) in edges]
        feeding.sort(key=lambda index: torch_compat.age(outputs[index].grad_fn))
        # Outputs that others are made from, each by itself and in order; and then the rest.
        self.stages = [(index,) for index in feeding] + [tuple(index for index in outputs if index not in feeding)]
        self.differentiated = [index for index, each in enumerate(self._given) if id(each) in reached]
        in_place = (*self.inputs.parameters, *self.inputs.buffers)
        self.reread = [index for index in in_place if _memory(self._given[index]) in saved]
        self.watched = sorted({*self.inputs.parameters, *self.inputs.copied, *self.reread})  # for changes in place

    def replay_forward(self, args: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        """The outputs, and what `buffers_before` takes."""
        if self.device.type == "cuda" and torch_compat.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.replay_forward(args)
        for index, target in self._targets:
            target.copy_(args[index].detach() if args[index].requires_grad else args[index])
        self._forward_graph.replay()
        copies = self._copies()
        increment_version(list(map(args.__getitem__, self._advanced)))
        state.context.note(*self._forward_calls)
        outputs = list(self._constants)
        for index, copy in zip(self._tensors, copies, strict=False):
            outputs[index] = copy
        return outputs, copies[len(self._tensors) :]

    def buffers_before(self, flat: Sequence[Tensor], args: Sequence[Any]) -> dict[int, Tensor]:
        """Copies of the buffers as a forward found them."""
        found = {}
        for places, values in zip(self._by_dtype.values(), flat, strict=True):
            for index, part in zip(places, values.split([args[index].numel() for index in places]), strict=True):
                found[index] = torch.empty_like(args[index]).copy_(part.view(args[index].shape))
        return found

    def discard(self) -> None:
        """Let go of the pool's memory, though old outputs still lead here. A backward that is due runs without it."""
        self._given, self._targets, self._outputs, self._before, self._incoming = [], [], [], [], {}
        self._copies, self._gradient_copies = CopiesOut((), self.device), GradientCopies((), self.device)
        self._forward_graph = self._backward_graph = None

    @property
    def awaits_backward(self) -> bool:
        return bool(self._outputs)

    def has_backward_for(self, gradients: Mapping[int, Tensor]) -> bool:
        """By output. The first call captures it, and raises if that fails."""
        if self.awaits_backward:
            try:
                with _modes_kept(self.device):
                    self._backward_graph = cuda_graphs.capture(
                        self.pool, self.device, lambda: self._capture_backward(gradients)
                    )
            finally:
                self._outputs = []
        return self._backward_graph is not None and gradients.keys() == self._incoming.keys()

    def _capture_backward(self, gradients: Mapping[int, Tensor]) -> None:
        with _unfilled():
            self._incoming = {index: torch.empty_like(gradient) for index, gradient in gradients.items()}
        outputs, wanted = [self._outputs[index] for index in gradients], [self._given[i] for i in self.differentiated]
        found = torch.autograd.grad(outputs, wanted, list(self._incoming.values()), allow_unused=True)
        self._gradient_copies = GradientCopies(found, self.device)

    def replay_backward(self, gradients: Mapping[int, Tensor], context: Context) -> list[Tensor | None]:
        for index, target in self._incoming.items():
            target.copy_(gradients[index])
        self._backward_graph.replay()
        context.note(*self._calls[len(self._forward_calls) :])
        return self._gradient_copies()
