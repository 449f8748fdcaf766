"""A weight gradient is taken in parts, one for each share of the pixels. These plans add them up."""

import math

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, in_three_axes, power_of_two
from convweld.ops.common.tensors import Pair, Shape
from convweld.ops.conv.kernels import weight
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.device import Device
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import Form, has_strides, map_form, table_form
from convweld.runtime.steps import Plan, Step

_FEW_PARTS = 32  # With more, the weight is small, and the time goes into reading the parts.
_MOST_TURNED_TAPS = 32


def _turned_sum(device: Device, parts: int, shape: Shape) -> Launch:
    (filters, channels), taps = shape[:2], math.prod(shape[2:])
    block_channels = fitting_block(channels, 16, 1024 // power_of_two(taps))
    return Launch(
        weight.conv_weight_gradient_sum_turned, device, (filters * ceil_div(channels, block_channels),),
        parts=parts, filters=filters, channels=channels, TAPS=taps, ALIGN=alignment(channels), BLOCK_PARTS=4,
        BLOCK_TAPS=power_of_two(taps), BLOCK_CHANNELS=block_channels, num_warps=device.warps(128),
    )  # fmt: skip


def sum_of_parts(device: Device, parts: int, total: Form, stored: Pair | None = None) -> Launch:
    """Adds channels-last float32 parts into a tensor of this form. A stem's lines have more (taps, channels)."""
    shape, strides = total.shape, total.strides
    (planes, lines, across), (line_taps, pixel) = in_three_axes(shape[2:]), stored or (shape[-1], shape[1])
    is_unpadded = (line_taps, pixel) == (across, shape[1])
    same_order = is_unpadded and has_strides(total, map_form(shape, total.dtype).strides)
    is_turned = is_unpadded and not same_order and has_strides(total, table_form(*shape).strides)
    if is_turned and parts <= _FEW_PARTS and math.prod(shape[2:]) <= _MOST_TURNED_TAPS:
        return _turned_sum(device, parts, shape)
    elements = shape[0] * planes * lines * line_taps * pixel
    block_parts, block_elements = (64, 32) if parts > _FEW_PARTS else (4, 512)
    names = ("filter_stride", "channel_stride", "plane_stride", "down_stride", "across_stride")
    return Launch(
        weight.conv_weight_gradient_sum, device, (ceil_div(elements, block_elements),),
        parts=parts, elements=elements, planes=planes, lines=lines, line_taps=line_taps, pixel=pixel,
        taps_across=across, channels=shape[1], **dict(zip(names, strides[:3] + strides[-2:], strict=True)),
        SAME_ORDER=same_order, ALIGN=alignment(elements), BLOCK_PARTS=block_parts, BLOCK_ELEMENTS=block_elements,
        num_warps=device.warps(128),
    )  # fmt: skip


def parts_form(problem: ConvProblem, parts: int, stored: Pair) -> Form:
    """A float32 weight gradient for each share of the pixels. `stored` is a line's taps and channels in one."""
    return table_form(parts, problem.weight[0] * math.prod(problem.weight[2:-1]) * math.prod(stored))


def summed(problem: ConvProblem, products: Step, stored: Pair) -> Plan:
    """The weight gradient from a step that writes "parts", one for each program along its grid's second axis."""
    parts = products.run.grid[1]
    dw = Form(problem.weight, problem.weight_strides, problem.weight_dtype)
    total = Step(sum_of_parts(problem.device, parts, dw, stored), ("parts", "dw"))
    buffers = {"parts": parts_form(problem, parts, stored), "dw": dw}
    return Plan(products.run.kernel.__name__, ("x", "dy"), ("dw",), buffers, (products, total))
