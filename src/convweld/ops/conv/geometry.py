"""How the kernels see a convolution's input: as it is, or repacked for a stem."""

import math
from typing import Any, NamedTuple

import torch

from convweld.ops.common.sizes import alignment, grid_dividers, in_three_axes, power_of_two
from convweld.ops.common.tensors import Pair
from convweld.ops.conv.problem import STEM_CHANNELS, ConvProblem, is_planar, is_stem
from convweld.runtime.memory import Form, map_form


class Geometry(NamedTuple):
    height: int
    width: int
    pixel: int  # elements between neighbouring pixels
    depth: int  # elements that one tap takes
    taps: Pair  # of a stem in a volume, its filter's planes and lines
    padding: Pair
    align: int  # divides every tap's offset
    line_taps: int  # stored in one line of a filter
    planes: int = 1


def geometry(problem: ConvProblem) -> Geometry:
    channels, (height, width), (lines, across) = problem.input[1], problem.input[-2:], problem.weight[-2:]
    if not is_stem(problem):
        padding = (problem.padding[0][0], problem.padding[1][0])
        return Geometry(height, width, channels, channels, (lines, across), padding, alignment(channels), across)
    line_taps = max(4, power_of_two(across))  # the tensor cores want a depth of 16 or more
    windows = zip(problem.output[2:], problem.stride, (*problem.weight[2:-1], line_taps), strict=True)
    planes, height, width = in_three_axes([(side - 1) * stride + taps for side, stride, taps in windows])
    taps = (lines, 1) if is_planar(problem) else (problem.weight[2], lines)
    depth, align = STEM_CHANNELS * line_taps, alignment(STEM_CHANNELS * problem.stride[-1])
    return Geometry(height, width + width % 2, STEM_CHANNELS, depth, taps, (0, 0), align, line_taps, planes)


def is_pointwise(problem: ConvProblem) -> bool:
    """Whether output pixel i depends on input pixel i alone, so that the pass is a plain matrix product."""
    return problem.weight[2:] == problem.stride == (1, 1) and problem.padding == ((0, 0), (0, 0))


def is_product(problem: ConvProblem) -> bool:
    """Whether the vendor is the BLAS library, which costs the host less and can add onto a gradient in place.

    In float32 and float16 a convolution stays one: PyTorch's switches for a product's precision must not reach it.
    """
    is_plain = is_pointwise(problem) and problem.groups == 1 and problem.dtype == torch.bfloat16
    return is_plain or problem.is_linear


def skips_pixels(problem: ConvProblem) -> bool:
    """Whether the data gradient leaves some of `onto` untouched. A strided 1×1 reaches only the first phase."""
    unpadded_point = problem.weight[2:] == (1, 1) and problem.padding[0][0] == problem.padding[1][0] == 0
    return problem.accumulates and problem.overwrites and unpadded_point and problem.stride != (1, 1)


def gather_arguments(problem: ConvProblem) -> dict[str, Any]:
    """The arguments shared by the two kernels that gather from x."""
    seen = geometry(problem)
    batch, filters = problem.output[:2]
    out_planes, out_height, out_width = in_three_axes(problem.output[2:])
    return {
        "rows": batch * math.prod(problem.output[2:]),
        "filters": filters,
        "depth": seen.depth,
        "pixel": seen.pixel,
        "height": seen.height,
        "width": seen.width,
        "out_height": out_height,
        "out_width": out_width,
        **grid_dividers(out_height, out_width),
        "planes": seen.planes,
        "out_planes": out_planes,
        "by_planes": grid_dividers(out_planes, 1)["by_height"],
        "TAPS": seen.taps,
        "STRIDE": problem.stride[-2:],
        "PLANE_STRIDE": 0 if is_planar(problem) else problem.stride[0],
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
    images = (problem.input[0], STEM_CHANNELS, *(seen.planes, seen.height, seen.width)[-len(problem.stride) :])
    filters = (problem.weight[0], STEM_CHANNELS, *problem.weight[2:-1], seen.line_taps)
    return map_form(images, problem.dtype), map_form(filters, problem.dtype)
