"""How the kernels see a convolution's input: as it is, or repacked for a stem."""

from typing import Any, NamedTuple

from convweld.ops.common.sizes import alignment, grid_dividers, power_of_two
from convweld.ops.common.tensors import Pair
from convweld.ops.conv.problem import STEM_CHANNELS, ConvProblem, is_stem
from convweld.runtime.memory import Form, map_form


class Geometry(NamedTuple):
    height: int
    width: int
    pixel: int  # elements between neighbouring pixels
    depth: int  # elements that one tap takes
    taps: Pair
    padding: Pair
    align: int  # divides every tap's offset

    @property
    def line_taps(self) -> int:
        """Taps stored in one line of a packed filter."""
        return self.taps[1] * self.depth // self.pixel


def geometry(problem: ConvProblem) -> Geometry:
    _, channels, height, width = problem.input
    lines, across = problem.weight[2:]
    if not is_stem(problem):
        padding = (problem.padding[0][0], problem.padding[1][0])
        return Geometry(height, width, channels, channels, (lines, across), padding, alignment(channels))
    line_taps = max(4, power_of_two(across))  # the tensor cores want a depth of 16 or more
    height = (problem.output[2] - 1) * problem.stride[0] + lines
    width = (problem.output[3] - 1) * problem.stride[1] + line_taps
    align = alignment(STEM_CHANNELS * problem.stride[1])
    return Geometry(height, width + width % 2, STEM_CHANNELS, STEM_CHANNELS * line_taps, (lines, 1), (0, 0), align)


def is_pointwise(problem: ConvProblem) -> bool:
    """Whether output pixel i depends on input pixel i alone, so that the pass is a plain matrix product."""
    return problem.weight[2:] == problem.stride == (1, 1) and problem.padding == ((0, 0), (0, 0))


def skips_pixels(problem: ConvProblem) -> bool:
    """Whether the data gradient leaves some of `onto` untouched. A strided 1×1 reaches only the first phase."""
    unpadded_point = problem.weight[2:] == (1, 1) and problem.padding[0][0] == problem.padding[1][0] == 0
    return problem.accumulates and problem.overwrites and unpadded_point and problem.stride != (1, 1)


def gather_arguments(problem: ConvProblem) -> dict[str, Any]:
    """The arguments shared by the two kernels that gather from x."""
    seen = geometry(problem)
    batch, filters, out_height, out_width = problem.output
    return {
        "rows": batch * out_height * out_width,
        "filters": filters,
        "depth": seen.depth,
        "pixel": seen.pixel,
        "height": seen.height,
        "width": seen.width,
        "out_height": out_height,
        "out_width": out_width,
        **grid_dividers(out_height, out_width),
        "TAPS": seen.taps,
        "STRIDE": problem.stride,
        "PADDING": seen.padding,
        "GATHERED": not is_pointwise(problem),
        "PADDED": not is_stem(problem) and problem.padding != ((0, 0), (0, 0)),
        "TF32": problem.tf32,
        "ALIGN_IN": seen.align,
        "ALIGN_OUT": alignment(filters),
    }


def packed_forms(problem: ConvProblem) -> tuple[Form, Form]:
    """A stem's images and filters as our kernels take them."""
    seen = geometry(problem)
    images = (problem.input[0], STEM_CHANNELS, seen.height, seen.width)
    filters = (problem.weight[0], STEM_CHANNELS, seen.taps[0], seen.line_taps)
    return map_form(images, problem.dtype), map_form(filters, problem.dtype)
