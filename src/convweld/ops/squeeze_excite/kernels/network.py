"""The small network between the passes over the map. All of it lies in the L2 cache, so tiles are small and many."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import dot, narrow
from convweld.ops.elementwise.kernels.activations import activate, through_activation
from convweld.runtime.launcher import Unaligned, kernel


@kernel
def gate_merge(
    sums_ptr: tl.tensor,
    values_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    segments: tl.int32,
    pitch: tl.int32,
    logits: tl.int32,
    SQUASH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Adds up a sample's segments: forward into its mean, and backward into the gradient of its logits.
    SUMS: tl.constexpr = 1 if gradients_ptr is None else 5
    sample, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(sample * segments, (sample + 1) * segments):
        total += tl.load(sums_ptr + part * SUMS * channels + channel, mask=inside, other=0.0)
    if gradients_ptr is None:
        tl.store(values_ptr + sample * pitch + channel, total / pixels, mask=inside)
    else:
        at = sample * pitch + logits + channel
        total = through_activation(total, tl.load(values_ptr + at, mask=inside, other=0.0), SQUASH)
        tl.store(gradients_ptr + at, total, mask=inside)


@kernel
def gate_norm_sums(
    sums_ptr: tl.tensor,
    values_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    norm_sums_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    segments: tl.int32,
    pitch: tl.int32,
    factors: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    # The norm's two sums for each sample. The gradient at a is g · factor + d(mean) / pixels.
    sample, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, kind = channel < channels, tl.arange(0, 2)[:, None]
    factor = tl.load(values_ptr + sample * pitch + factors + channel, mask=inside, other=0.0)
    spread = tl.load(gradients_ptr + sample * pitch + channel, mask=inside, other=0.0) / pixels
    total = tl.zeros((2, BLOCK), tl.float32)
    for part in range(sample * segments, (sample + 1) * segments):
        at = sums_ptr + (part * 5 + 1 + kind) * channels + channel
        total += factor * tl.load(at, mask=inside, other=0.0)
        total += spread * tl.load(at + 2 * channels, mask=inside, other=0.0)
    tl.store(norm_sums_ptr + (sample * 2 + kind) * channels + channel, total, mask=inside)


@triton.jit
def _tile(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    row = index // tl.cdiv(columns, BLOCK) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = index % tl.cdiv(columns, BLOCK) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, row < rows, column < columns


@triton.jit
def _product(
    left: tl.tuple, right: tl.tuple, depth: tl.tensor, TF32: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    """Each side is (pointers at depth 0, which of them are inside, the stride along the depth)."""
    total = tl.zeros((left[0].shape[0], right[0].shape[1]), tl.float32)
    for start in range(0, depth, BLOCK_DEPTH):
        lane = start + tl.arange(0, BLOCK_DEPTH)
        one = tl.load(left[0] + lane[None, :] * left[2], mask=left[1] & (lane < depth)[None, :], other=0.0)
        other = tl.load(right[0] + lane[:, None] * right[2], mask=right[1] & (lane < depth)[:, None], other=0.0)
        total = dot(one.to(tl.float32), other.to(tl.float32), total, TF32)
    return total


@kernel
def gate_layer(
    values_ptr: tl.tensor,
    w_ptr: Unaligned,
    bias_ptr: Unaligned,
    samples: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    pitch: tl.int32,
    source: tl.int32,
    target: tl.int32,
    activated: tl.int32,
    ACT: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # One linear layer, from the table's columns at `source` to those at `target`, and through ACT to `activated`.
    sample, output, is_sample, is_output = _tile(tl.program_id(0), samples, outputs, BLOCK)
    row_ptr = values_ptr + sample * pitch
    left, right = (row_ptr + source, is_sample, 1), (w_ptr + output * inputs, is_output, 1)
    total = _product(left, right, inputs, TF32, BLOCK_DEPTH)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + output, mask=is_output, other=0.0).to(tl.float32)
    tl.store(row_ptr + target + output, total, mask=is_sample & is_output)
    tl.store(row_ptr + activated + output, activate(total, ACT), mask=is_sample & is_output)


@kernel
def gate_layer_gradients(
    values_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    w_ptr: Unaligned,
    dw_ptr: tl.tensor,
    bias_gradient_ptr: tl.tensor,
    samples: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    pitch: tl.int32,
    source: tl.int32,
    target: tl.int32,
    before: tl.int32,
    BEFORE: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # The first programs make the input's gradient, and take it back through BEFORE, the activation that made the input
    # from the columns at `before`. The others make the weight's and the bias's.
    input_tiles = tl.cdiv(samples, BLOCK) * tl.cdiv(inputs, BLOCK)
    if tl.program_id(0) < input_tiles:
        sample, input, is_sample, is_input = _tile(tl.program_id(0), samples, inputs, BLOCK)
        total = _product(
            (gradients_ptr + sample * pitch + target, is_sample, 1), (w_ptr + input, is_input, inputs),
            outputs, TF32, BLOCK_DEPTH,
        )  # fmt: skip
        at, inside = sample * pitch + before + input, is_sample & is_input
        total = through_activation(total, tl.load(values_ptr + at, mask=inside, other=0.0), BEFORE)
        tl.store(gradients_ptr + at, total, mask=inside)
    else:
        output, input, is_output, is_input = _tile(tl.program_id(0) - input_tiles, outputs, inputs, BLOCK)
        output_ptr = gradients_ptr + target + output
        total = _product(
            (output_ptr, is_output, pitch), (values_ptr + source + input, is_input, pitch), samples, TF32, BLOCK_DEPTH
        )
        tl.store(dw_ptr + output * inputs + input, narrow(total, dw_ptr.dtype.element_ty), mask=is_output & is_input)
        if bias_gradient_ptr is not None:
            if tl.min(input) == 0:
                sums = tl.zeros((BLOCK, BLOCK_DEPTH), tl.float32)
                for start in range(0, samples, BLOCK_DEPTH):
                    lane = start + tl.arange(0, BLOCK_DEPTH)[None, :]
                    sums += tl.load(output_ptr + lane * pitch, mask=is_output & (lane < samples), other=0.0)
                summed = narrow(tl.sum(sums, 1, keep_dims=True), bias_gradient_ptr.dtype.element_ty)
                tl.store(bias_gradient_ptr + output, summed, mask=is_output)
