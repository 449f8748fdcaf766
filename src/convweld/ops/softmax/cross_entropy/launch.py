"""Plans for the Triton back end. They take their tiles from logsumexp's rules."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.sizes import ceil_div, divider, power_of_two
from convweld.ops.layout.api import with_strides
from convweld.ops.softmax import configs
from convweld.ops.softmax.cross_entropy.kernels.backward import cross_entropy_gradient, cross_entropy_packed_gradient
from convweld.ops.softmax.cross_entropy.kernels.forward import cross_entropy_rows, cross_entropy_total
from convweld.ops.softmax.cross_entropy.problem import LossProblem, Settings, saved_length
from convweld.ops.softmax.launch import form_for
from convweld.ops.softmax.problem import Ints, Operand, Problem, dense_strides, geometry, other_dims
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import Form, has_strides, map_form

# Forward has at most this many programs a processor. More would even out their ends, but each leaves a partial sum.
_PROGRAMS = 62
_VECTORS = 256  # that a program of the packed gradient takes
_LONGEST_PACKED = 64  # longer rows are cut into an aligned body and edges


def _as_rows(problem: LossProblem, logits: Operand, dense: Operand) -> Problem:
    """The problem as logsumexp's backward, which has the same three kinds of operand."""
    by_row = Operand(dense_strides(problem.shape, other_dims(len(problem.shape), (1,))), torch.float32)
    return Problem(
        "logsumexp", problem.shape, (1,), torch.float32, problem.device, logits, dense, problem.shape, by_row
    )


def _copied(operand: Operand, strides: Ints) -> Operand:
    return operand if operand.strides == strides else Operand(strides, operand.dtype)


class _Pass:
    """Tiles walk the logits by their own strides, and probabilities and the gradient by the *dense* ones."""

    def __init__(self, problem: LossProblem, backward: bool) -> None:
        self._problem, self._gradient_strides = problem, problem.gradient_strides
        contiguous = dense_strides(problem.shape, range(len(problem.shape)))
        for strides, dense in (problem.logits.strides, self._gradient_strides), (contiguous, contiguous):
            logits = _copied(problem.logits, strides)
            if problem.has_labels:
                other = Operand(dense, logits.dtype) if backward else logits
            else:
                other = _copied(problem.target, dense)
            if shape := geometry(rows := _as_rows(problem, logits, other)):
                break
        assert shape is not None  # contiguous tensors always have one
        self._strides, self._dense = strides, dense
        access = configs.access(rows, shape)
        of_rows = rows if backward else replace(rows, grad=None)
        self._config = config = configs.choose(of_rows, shape, access, few_programs=not backward)
        schedule = config.schedule if config.schedule in ("resident", "mapped") else "streamed"
        self.kernel = schedule + ("_columns" if access.across else "_rows")
        self.kernel += "_after_copy" * (strides != problem.logits.strides)
        self._rows, self._groups = shape.rows, ceil_div(shape.rows, config.rows)
        self._longest_body = shape.length - shape.length % (access.peel or 1)
        own, other_strides, by_row = (shape.strides[name] for name in ("source", "result", "grad"))
        self._arguments: dict[str, Any] = {
            "count": shape.rows,
            "inner": shape.inner,
            "classes": shape.length,
            **{f"logits_{name}": getattr(own, name) for name in ("outer", "inner", "step")},
            **{f"dense_{name}": getattr(other_strides, name) for name in ("outer", "inner", "step")},
            "row_outer": by_row.outer,
            "row_inner": by_row.inner,
            "LABELS": problem.has_labels,
            "DENSE": problem.smooths or not problem.has_labels,
            "F": replace(form_for(rows, shape, access, config), schedule=schedule, backward=False),
            "num_warps": problem.device.warps(config.threads),
        }

    def _inputs(self, logits: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        target = target.contiguous() if self._problem.has_labels else with_strides(target, self._dense)
        return with_strides(logits, self._strides), target, None if weight is None else weight.contiguous()

    def _scalars(self, settings: Settings) -> tuple[int, float, float]:
        return settings.ignore_index, 1.0 - settings.smoothing, settings.smoothing / self._problem.shape[1]


class Forward(_Pass):
    def __init__(self, problem: LossProblem) -> None:
        super().__init__(problem, backward=False)
        device, self._reduces = problem.device, problem.reduction != "none"
        most = _PROGRAMS * device.processors
        self._programs = min(self._groups, most)
        self._sum_rows = Launch(cross_entropy_rows, device, (self._programs,), **self._arguments, REDUCES=self._reduces)
        block = 1024 if self._programs <= 1024 else power_of_two(most)
        self._total = Launch(
            cross_entropy_total,
            device,
            (1,),
            programs=self._programs,
            count=self._rows,
            MEAN=problem.reduction == "mean",
            BLOCK=block,
            num_warps=device.warps(block // 16),
        )

    def __call__(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        problem = self._problem
        loss = logits.new_empty(problem.loss_shape, dtype=problem.loss_dtype)
        saved = logits.new_empty(saved_length(problem.shape), dtype=torch.float32) if problem.saves else None
        result = logits.new_empty(2 * self._programs, dtype=torch.float32) if self._reduces else loss
        self._sum_rows(*self._inputs(logits, target, weight), result, saved, *self._scalars(settings))
        if self._reduces:
            self._total(result, loss, saved)
        return loss, saved


class Backward(_Pass):
    def __init__(self, problem: LossProblem) -> None:
        super().__init__(problem, backward=True)
        packed = map_form(problem.shape, problem.dtype).strides
        lie_end_to_end = all(
            has_strides(Form(problem.shape, each, problem.dtype), packed) for each in (self._strides, self._dense)
        )
        if lie_end_to_end and problem.shape[1] <= _LONGEST_PACKED:
            self.kernel, self._map = "packed_rows", self._packed()
        else:
            self._map = self._tiled()

    def _tiled(self) -> Launch:
        problem, parts = self._problem, ceil_div(self._longest_body, self._config.block * self._config.chunks)
        grid = (self._groups * parts,)
        return Launch(
            cross_entropy_gradient, problem.device, grid, parts=parts, **self._arguments, REDUCTION=problem.reduction
        )

    def _packed(self) -> Launch:
        problem, classes = self._problem, self._problem.shape[1]
        # The last vector must be whole too.
        vector = math.gcd(16 // problem.dtype.itemsize, power_of_two(classes + 1) // 2, self._rows * classes)
        rows = _VECTORS // classes * vector
        multiplier, shift = divider(classes)
        return Launch(
            cross_entropy_packed_gradient,
            problem.device,
            (ceil_div(self._rows, rows),),
            count=self._rows,
            classes=classes,
            rows=rows,
            multiplier=multiplier,
            shift=shift,
            LABELS=self._arguments["LABELS"],
            DENSE=self._arguments["DENSE"],
            REDUCTION=problem.reduction,
            BLOCK=_VECTORS,
            VECTOR=vector,
            num_warps=problem.device.warps(128),
        )

    def __call__(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings, grad: Tensor, saved: Tensor
    ) -> Tensor:
        result = logits.new_empty_strided(logits.shape, self._dense)
        self._map(*self._inputs(logits, target, weight), result, saved, grad.contiguous(), *self._scalars(settings))
        return with_strides(result, self._gradient_strides)
