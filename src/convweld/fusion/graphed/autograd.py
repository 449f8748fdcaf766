"""A replayed call under autograd.

An output that others are made from gets a node of its own, so that its gradient can be asked for. The nodes form a
chain. Each notes the gradients of its outputs, and the first, which backward reaches last, replays the graph.

A backward that the graph cannot serve runs the forward again in the ordinary way, with the buffers and the random
state as they were, and differentiates that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.fusion.graphed.recording import Recording
from convweld.ops.common.tensors import has_no_memory
from convweld.runtime import cuda_graphs, torch_compat
from convweld.runtime.context import entered, state

_MOST_MISSES = 3


class _Again(NamedTuple):
    args: list[Any]
    outputs: Sequence[Any]


class Replayed:
    """One call. It holds its pool until its backward has run, or its outputs are dropped."""

    def run(self, recording: Recording, args: Sequence[Any], after_capture: Callable[[Recording], None]) -> list[Any]:
        self._recording, self._args, self._context = recording, args, state.context
        self._holds_pool, self._after_capture = True, after_capture
        if not recording.differentiated:
            outputs, _ = recording.replay_forward(args)
            cuda_graphs.release(recording.pool)
            return outputs
        self._random = cuda_graphs.generator(recording.device).get_state()
        outputs, self._before = recording.replay_forward(args)
        self._versions = self._versions_now()
        self._backward, self._spent = -1, set[int]()
        operands: Sequence[Tensor] = [args[index] for index in recording.differentiated]
        for stage, places in enumerate(recording.stages):
            operands = _apply((self, stage, [outputs[index] for index in places]), *operands)
            for index, output in zip(places, operands, strict=True):
                outputs[index] = output
        return outputs

    def _versions_now(self) -> list[int]:
        return torch_compat.versions(list(map(self._args.__getitem__, self._recording.watched)))

    def _require_unchanged(self, places: Sequence[int]) -> None:
        if (now := self._versions_now()) == self._versions:
            return
        for index, old, new in zip(self._recording.watched, self._versions, now, strict=True):
            if old != new and index in places:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a tensor of shape {tuple(self._args[index].shape)} is at version {new}; expected {old}"
                )

    def note(self, stage: int, gradients: Sequence[Tensor | None]) -> None:
        """Keep the part of each output's gradient that came from the user's code, and not from a later output."""
        if self._backward != torch_compat.current_backward():
            self._backward = torch_compat.current_backward()
            self._direct: dict[int, Tensor] = {}
            self._handed: dict[int, Tensor] = {}
            self._again: _Again | None = None
        for index, gradient in zip(self._recording.stages[stage], gradients, strict=True):
            if gradient is None:
                continue
            if index in self._spent or not self._args:
                raise RuntimeError(
                    "Trying to backward through the graph a second time. Specify retain_graph=True if you need to."
                )
            self._direct[index] = gradient - self._handed[index] if index in self._handed else gradient

    def to_earlier_output(self, stage: int) -> Tensor | None:
        """What the later outputs add to the gradient of the one before this stage."""
        if not self._direct:
            return None
        (index,) = self._recording.stages[stage - 1]
        again = self._forward_again("has an output whose own gradient is looked at")
        (gradient,) = self._differentiate(again, [again.outputs[index]], retain=True)
        if gradient is not None:
            self._handed[index] = gradient
        return gradient

    def to_inputs(self) -> Sequence[Tensor | None]:
        recording, retains = self._recording, torch_compat.backward_retains_graph()
        if not self._direct:
            return [None] * len(recording.differentiated)
        if (reason := self._why_not_replayed(retains)) is None:
            found: Sequence[Tensor | None] = recording.replay_backward(self._direct, self._context)
            recording.misses = 0
        else:
            again = self._forward_again(reason)
            found = self._differentiate(again, [again.args[index] for index in recording.differentiated], retains)
        if not retains:
            self._finish()
        self._direct, self._handed, self._again = {}, {}, None
        return found

    def _why_not_replayed(self, retains: bool) -> str | None:
        recording = self._recording
        if self._again or retains or not self._holds_pool or torch.is_grad_enabled():
            return "is differentiated more than once"
        if any(map(has_no_memory, self._direct.values())) or torch_compat.dispatch_modes():
            return "is differentiated under a transform or a dispatch mode"
        self._require_unchanged(recording.reread)
        is_first = recording.awaits_backward
        try:
            serves = recording.has_backward_for(self._direct)
        except Exception as error:  # the ordinary way raises it again, if it is no fault of the capture
            recording.objection = f"has a backward that cannot be captured ({first_line(error)})"
            recording.discard()
            return recording.objection
        if is_first:
            self._after_capture(recording)
        return None if serves else "gets gradients for other outputs from call to call"

    def _finish(self) -> None:
        """Another output, if it shares nothing with these, may yet have a backward of its own."""
        if self._holds_pool:
            cuda_graphs.release(self._recording.pool)
        self._holds_pool = False
        self._spent.update(self._direct)
        if self._spent.issuperset(self._recording.stages[-1]):
            self._args, self._before = (), []

    def _forward_again(self, reason: str) -> _Again:
        if self._again:
            return self._again
        recording, generator = self._recording, cuda_graphs.generator(self._recording.device)
        recording.misses += 1
        if recording.misses >= _MOST_MISSES:
            recording.objection = recording.objection or reason
        self._require_unchanged(self._recording.watched)
        args, now, (_, autocast, dtype) = list(self._args), generator.get_state(), recording.modes
        for index, buffer in recording.buffers_before(self._before, args).items():
            args[index] = args[index] if args[index].requires_grad else buffer
        generator.set_state(self._random)
        try:
            with torch.enable_grad(), torch.autocast(recording.device.type, dtype, autocast), entered(self._context):
                for index in recording.differentiated:  # aliases, so that no hook of the user's fires twice
                    args[index] = args[index].view_as(args[index])
                self._again = _Again(args, recording.forward(*args))
        finally:
            generator.set_state(now)
        return self._again

    def _differentiate(self, again: _Again, wanted: Sequence[Tensor], retain: bool) -> Sequence[Tensor | None]:
        outputs, twice = [again.outputs[index] for index in self._direct], torch.is_grad_enabled()
        gradients = list(self._direct.values())
        return torch.autograd.grad(outputs, wanted, gradients, retain or twice, twice, allow_unused=True)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


class Graphed(torch.autograd.Function):
    """apply((call, stage, outputs), *operands). A later stage's one operand is the output of the stage before."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Replayed, int, list[Tensor]], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.stage, outputs = given
        ctx.earlier = operands[0] if ctx.stage else None
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.note(ctx.stage, gradients)
        if not ctx.stage:
            return None, *ctx.call.to_inputs()
        earlier = ctx.earlier
        if not torch_compat.backward_retains_graph():
            ctx.earlier = None
        is_watched = earlier is None or earlier.retains_grad or torch_compat.has_gradient_hooks(earlier)
        return None, ctx.call.to_earlier_output(
            ctx.stage
        ) if is_watched or not torch_compat.backward_is_whole() else None


# Without the wrapper that looks for torch.func transforms, under which no capture runs.
_apply = super(torch.autograd.Function, Graphed).apply
