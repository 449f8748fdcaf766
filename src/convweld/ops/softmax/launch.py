"""Plans for the Triton back end: the launches of one pass, and the buffers that they need."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from convweld.ops.common.sizes import ceil_div, power_of_two
from convweld.ops.softmax import configs
from convweld.ops.softmax.kernels.schedules import softmax_matrix, softmax_rows
from convweld.ops.softmax.problem import (
    Geometry,
    Operand,
    Problem,
    Strides,
    dense_strides,
    exact_dtype,
    geometry,
    other_dims,
)
from convweld.runtime.launcher import Launch

_HOST_BOUND = 2**21  # a pass over fewer elements takes the GPU less time than its launch takes the host
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}
# The dimension of a tile along which Triton lays a warp when it can prove no dimension contiguous.
_WARP_DIM = 0 if triton.__version__.startswith("3.6.") else 1


@dataclass(frozen=True)
class Form:
    """All that the kernel knows at compile time. Sizes are not part of it."""

    op: str
    backward: bool
    schedule: str  # "resident", "staggered", or a streamed one: "sum", "finish" or "both"
    axis: int  # the dimension of a tile that runs along a row
    rows: int
    block: int
    chunks: int
    parts: int  # room for this many partial sums a row
    source_unit: str
    result_unit: str
    grad_unit: str
    step_align: int
    row_align: int
    peel: int
    edge: int  # the width of the tile for heads and tails: an element for each thread, or each would take several
    nested: bool  # whether rows take two strides
    folded: bool  # whether a row's elements take two strides
    index: Any
    seen: Any  # inputs are rounded to this dtype first, as `dtype=` asks
    exact: Any  # the dtype of the arithmetic
    largest: float  # its largest finite value
    denormal: bool  # whether results under 2⁻¹²⁶ are kept

    def __repr__(self) -> str:
        """Triton makes cache keys and symbol names of this."""
        return "_".join(str(value) for name, value in vars(self).items() if name != "largest")


def form_for(problem: Problem, shape: Geometry, access: configs.Access, config: configs.Config) -> Form:
    exact = exact_dtype(problem.dtype)
    extent = max(
        sum((size - 1) * stride for size, stride in zip(problem.shape, operand.strides, strict=True))
        for operand in problem.whole_operands.values()
    )
    rounds = torch.promote_types(problem.source.dtype, problem.dtype) != problem.dtype
    return Form(
        op=problem.op,
        backward=problem.backward,
        schedule=config.schedule,
        axis=1 - _WARP_DIM if access.across else _WARP_DIM,
        rows=config.rows,
        block=config.block,
        chunks=config.chunks,
        parts=1,
        source_unit=access.units["source"],
        result_unit=access.units.get("result", ""),
        grad_unit=access.units.get("grad", ""),
        step_align=access.step_align,
        row_align=access.row_align,
        peel=access.peel,
        edge=max(access.peel, config.threads // config.rows),
        nested=shape.inner < shape.rows,
        folded=shape.span < shape.length,
        index=tl.int64 if max(extent, shape.rows, shape.length) >= 2**30 else tl.int32,
        seen=_TYPES[problem.dtype if rounds else exact],
        exact=_TYPES[exact],
        largest=torch.finfo(exact).max,
        denormal=problem.result.dtype.itemsize > 2,
    )


def _is_small_matrix(problem: Problem, shape: Geometry) -> bool:
    contiguous = Strides(outer=0, inner=shape.length if shape.rows > 1 else 0, fold=0, step=1)
    return (
        problem.op != "logsumexp"
        and not problem.backward
        and shape.strides["source"] == shape.strides["result"] == contiguous
        and shape.rows * shape.length < _HOST_BOUND
    )


class Pass:
    """Runs a problem that has a geometry."""

    has_run = False  # so its kernels could be built

    def __init__(self, problem: Problem, shape: Geometry) -> None:
        access = configs.access(problem, shape)
        config = configs.choose(problem, shape, access)
        form = form_for(problem, shape, access, config)
        self.kernel = config.schedule + ("_columns" if access.across else "_rows")
        self._result = (problem.result_shape, problem.result_strides)
        self._dtype = problem.result.dtype
        self._like_source = (*self._result, self._dtype) == (
            problem.shape,
            problem.source.strides,
            problem.source.dtype,
        )
        self._exact = exact_dtype(problem.dtype) if problem.keeps_exact else None
        self._scratch: tuple[Any, int, torch.dtype] | None = None

        stretch = config.block * config.chunks
        groups, stretches = ceil_div(shape.rows, config.rows), ceil_div(shape.length, stretch)
        reach = stretch * ceil_div(stretches, config.parts or stretches)
        parts = ceil_div(shape.length, reach)
        room = max(power_of_two(config.parts or parts), config.threads // config.rows)
        lag = parts + config.slack
        strides = {
            f"{name}_{kind}": stride
            for name, found in shape.strides.items()
            for kind, stride in found._asdict().items()
        }

        def launch(schedule: str, programs: int, room: int = 1) -> Launch:
            return Launch(
                softmax_rows,
                problem.device,
                (programs,),
                rows=shape.rows,
                inner=shape.inner,
                length=shape.length,
                span=shape.span,
                parts=parts,
                reach=reach,
                lag=lag,
                **strides,
                F=dataclasses.replace(form, schedule=schedule, parts=room),
                num_warps=problem.device.warps(config.threads),
            )

        self._matrix = self._like_source and config.schedule == "resident" and _is_small_matrix(problem, shape)
        if self._matrix:
            sizes = {"rows": shape.rows, "length": shape.length}
            warps = problem.device.warps(config.threads)
            self._launches = [Launch(softmax_matrix, problem.device, (groups,), **sizes, F=form, num_warps=warps)]
        elif config.schedule == "staggered":
            self._launches = [launch("staggered", groups * parts + lag, room)]
            self._scratch = (torch.zeros, 1 + (groups * parts + lag) * config.rows, torch.int64)
        elif config.schedule == "split":
            finish = launch("finish", groups if problem.reduces else groups * parts, room)
            self._launches = [launch("sum", groups * parts), finish]
            self._scratch = (torch.empty, 2 * groups * parts * config.rows, exact_dtype(problem.dtype))
        else:
            schedule = {"resident": "resident", "streamed": "both", "mapped": "finish"}[config.schedule]
            self._launches = [launch(schedule, groups * parts)]

    def __call__(self, source: Tensor, grad: Tensor | None = None, exact: Tensor | None = None) -> Any:
        if self._like_source:
            result = torch.empty_like(source)
        else:
            result = source.new_empty_strided(*self._result, dtype=self._dtype)
        if self._matrix:
            self._launches[0](source, result)
            self.has_run = True
            return result
        if self._exact is not None:
            exact = torch.empty_like(result, dtype=self._exact)
        scratch = None
        if self._scratch is not None:
            allocate, size, dtype = self._scratch
            scratch = allocate(size, dtype=dtype, device=source.device)
        for launch in self._launches:
            launch(source, result, grad, exact, scratch)
        self.has_run = True
        return result if self._exact is None else (result, exact)

    def shortcut(self) -> Callable[[Tensor], Tensor]:
        """The same forward pass, for calls so small that each step on the host shows."""
        if not self._matrix:
            return self.__call__
        launch, empty_like = self._launches[0].__call__, torch.empty_like

        def run(source: Tensor) -> Tensor:
            result = empty_like(source)
            launch(source, result)
            return result

        return run


class Repacked:
    """Runs a problem whose strides are too many for the kernel, by copying the operands at fault."""

    def __init__(self, problem: Problem) -> None:
        rank, whole = len(problem.shape), problem.whole_operands
        rows_last = dense_strides(problem.shape, (*other_dims(rank, problem.axes), *problem.axes))
        attempts = [(rows_last, tuple(whole))]  # always has a geometry
        if not problem.reduces:
            inputs = [names for names in (("grad",), ("source",), ("grad", "source")) if set(names) <= set(whole)]
            attempts = [(problem.result.strides, names) for names in inputs] + attempts
        for self._strides, self._copied in attempts:
            changes: dict[str, Any] = {name: Operand(self._strides, whole[name].dtype) for name in self._copied}
            repacked = dataclasses.replace(problem, **changes)
            if shape := geometry(repacked):
                self._pass = Pass(repacked, shape)
                break
        self._result_strides = problem.result.strides
        self.kernel = self._pass.kernel + "_after_copy"

    def __call__(self, source: Tensor, grad: Tensor | None = None, exact: Tensor | None = None) -> Any:
        if "source" in self._copied:
            source = _copy(source, self._strides)
        if grad is not None and "grad" in self._copied:
            grad = _copy(grad, self._strides)
        result = self._pass(source, grad, exact)
        return _copy(result, self._result_strides) if "result" in self._copied else result


def _copy(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class Empty:
    """A problem with no elements launches nothing. The logsumexp of no values is −inf."""

    kernel = "empty"

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def __call__(self, source: Tensor, grad: Tensor | None = None, exact: Tensor | None = None) -> Any:
        problem = self._problem
        result = source.new_empty_strided(problem.result_shape, problem.result_strides, dtype=problem.result.dtype)
        result.fill_(-torch.inf)
        return (result, result.to(exact_dtype(problem.dtype), copy=True)) if problem.keeps_exact else result


def build(problem: Problem) -> Pass | Repacked | Empty:
    if 0 in problem.shape:
        return Empty(problem)
    shape = geometry(problem)
    return Pass(problem, shape) if shape else Repacked(problem)
