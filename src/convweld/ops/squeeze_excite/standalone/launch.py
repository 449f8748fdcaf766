"""The two kernels, bound to a problem once for each set of operands."""

from torch import Tensor

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block
from convweld.ops.common.tensors import nhwc
from convweld.ops.squeeze_excite.standalone import kernels
from convweld.ops.squeeze_excite.standalone.problem import ExciteProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import allocate, map_form


class Excite:
    def __init__(self, problem: ExciteProblem) -> None:
        self.problem, self._form = problem, map_form(problem.shape, problem.dtype, problem.pitch)
        samples, channels, height, width = problem.shape
        self._pixels = pixels = height * width
        block = fitting_block(channels, 16, 32 if pixels > 1024 else 64)
        strips, device = samples * ceil_div(channels, block), problem.device
        shared = {"pixels": pixels, "channels": channels, "ALIGN": alignment(channels), "BLOCK_CHANNELS": block}
        threads = 256 if pixels > 1024 else 128
        walking = {
            **shared,
            "BLOCK_PIXELS": (8192 if pixels > 1024 else 2048) // block,
            "num_warps": device.warps(threads),
        }
        self._mean, self._dot = (Launch(kernels.excite_sums, device, (strips,), **walking) for _ in range(2))
        tiled = {**shared, "OUT_PITCH": problem.pitch, "BLOCK_PIXELS": 2048 // block, "num_warps": device.warps(128)}
        grid = (strips * ceil_div(pixels, 2048 // block),)
        terms = (True, False), (False, True), (True, True)
        self._scale = {given: Launch(kernels.excite_scale, device, grid, **tiled) for given in terms}

    def build(self) -> None:
        """Raises BuildError now, if a kernel cannot be built, rather than halfway through a step."""
        dtype = self.problem.dtype
        calls: list[tuple[Launch, tuple[object, ...]]] = [(self._mean, (dtype, None, dtype, 1.0))]
        calls.append((self._dot, (dtype, dtype, dtype, 1.0)))
        for (scales, spreads), launch in self._scale.items():
            calls.append((launch, (*[dtype if scales else None] * 2, dtype if spreads else None, dtype)))
        for launch, leading in calls:
            launch.compile_ahead(leading)
        for launch, leading in calls:
            launch.build(leading)

    def sums(self, x: Tensor, other: Tensor | None) -> Tensor:
        """x's mean, or the sum of x · other, as [samples, channels, 1, 1]."""
        sums = x.new_empty((*self.problem.shape[:2], 1, 1))
        if other is None:
            self._mean(nhwc(x, x.dtype), None, sums, 1.0 / self._pixels)
        else:
            self._dot(nhwc(x, x.dtype), nhwc(other, x.dtype), sums, 1.0)
        return sums

    def scale(self, x: Tensor | None, scale: Tensor | None, spread: Tensor | None, out: Tensor | None = None) -> Tensor:
        operands = [None if tensor is None else nhwc(tensor, self.problem.dtype) for tensor in (x, scale, spread)]
        device = next(tensor.device for tensor in operands if tensor is not None)
        out = allocate(self._form, device) if out is None else out
        self._scale[x is not None, spread is not None](*operands, out)
        return out
