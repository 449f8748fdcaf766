"""The passes over the map, which is [samples, pixels, channels]. A program stays within one sample."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow, pitch_of, program_tile
from convweld.ops.elementwise.kernels.activations import activate, through_activation
from convweld.ops.norm.kernels.backward import load_terms, through_norm
from convweld.ops.norm.kernels.statistics import load_norm, normalize
from convweld.runtime.launcher import kernel


@triton.jit
def _tile(
    sample: tl.tensor, start: tl.tensor, pixels: tl.tensor, channel: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    step = tl.arange(0, BLOCK)[:, None]
    offset = (sample.to(tl.int64) * pixels + start) * channels + (step * channels + channel)
    return offset, (step < pixels - start) & (channel < channels)


@triton.jit
def of_sample(
    table_ptr: tl.tensor, sample: tl.tensor, pitch: tl.tensor, first: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    return tl.load(table_ptr + aligned(sample * pitch + first, 8) + channel, mask=channel < channels, other=0.0)


@kernel
def gate_sums(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    segments: tl.int32,
    STAGES: tl.constexpr,
    ACT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y, and in backward the gradient g, once. Writes [samples, segments, n, channels]. Forward's one sum is Σ a.
    # Backward's five are Σ g·a, for the gate, and all that the norm will need once the gate's gradient is known:
    # Σ g·s, Σ g·s·d, Σ s and Σ s·d, where s is the activation's slope and d = y − mean.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    norm = load_norm(statistics_ptr, channel, channels)
    sums: tl.tuple = (tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32),) * (1 if gradient_ptr is None else 5)
    for start in tl.range(part % segments * BLOCK_PIXELS, pixels, segments * BLOCK_PIXELS, num_stages=STAGES):
        offset, inside = _tile(part // segments, start, pixels, channel, channels, BLOCK_PIXELS)
        y = tl.load(y_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        normed = normalize(y, norm)
        if gradient_ptr is None:
            sums = (sums[0] + tl.where(inside, activate(normed, ACT), 0.0),)
        else:
            gradient = tl.load(gradient_ptr + offset, mask=inside, other=0.0).to(tl.float32)
            slope = through_activation(tl.where(inside, 1.0, 0.0), normed, ACT)
            centred = slope * (y - norm[0])
            sums = (
                sums[0] + gradient * activate(normed, ACT),
                sums[1] + gradient * slope,
                sums[2] + gradient * centred,
                sums[3] + slope,
                sums[4] + centred,
            )
    at = sums_ptr + part.to(tl.int64) * len(sums) * channels + channel
    for index in tl.static_range(len(sums)):
        tl.store(at + index * channels, tl.sum(sums[index], 0, keep_dims=True), mask=channel < channels)


@kernel
def gate_apply(
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    pitch: tl.int32,
    factors: tl.int32,
    ACT: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads y and writes the output, a tile a program.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    sample, start = part // tl.cdiv(pixels, BLOCK_PIXELS), part % tl.cdiv(pixels, BLOCK_PIXELS) * BLOCK_PIXELS
    offset, inside = _tile(sample, start, pixels, channel, channels, BLOCK_PIXELS)
    y = tl.load(y_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    value = activate(normalize(y, load_norm(statistics_ptr, channel, channels)), ACT)
    value *= of_sample(values_ptr, sample, pitch, factors, channel, channels)
    destination, _ = _tile(sample, start, pixels, channel, pitch_of(channels, OUT_PITCH), BLOCK_PIXELS)
    tl.store(out_ptr + destination, narrow(value, out_ptr.dtype.element_ty), mask=inside)


@kernel
def gate_input_gradient(
    gradient_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    values_ptr: tl.tensor,
    gradients_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    y_gradient_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    pitch: tl.int32,
    factors: tl.int32,
    ACT: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads the gradient and y, and writes y's gradient, a tile a program.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    sample, start = part // tl.cdiv(pixels, BLOCK_PIXELS), part % tl.cdiv(pixels, BLOCK_PIXELS) * BLOCK_PIXELS
    offset, inside = _tile(sample, start, pixels, channel, channels, BLOCK_PIXELS)
    y = tl.load(y_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    gradient = tl.load(gradient_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    gradient *= of_sample(values_ptr, sample, pitch, factors, channel, channels)
    gradient += of_sample(gradients_ptr, sample, pitch, 0, channel, channels) * (1.0 / pixels)
    norm = load_norm(statistics_ptr, channel, channels)
    gradient = through_activation(gradient, normalize(y, norm), ACT)
    at_y = through_norm(gradient, y, norm, load_terms(terms_ptr, channel, channels))
    destination, _ = _tile(sample, start, pixels, channel, pitch_of(channels, OUT_PITCH), BLOCK_PIXELS)
    tl.store(y_gradient_ptr + destination, narrow(at_y, y_gradient_ptr.dtype.element_ty), mask=inside)
