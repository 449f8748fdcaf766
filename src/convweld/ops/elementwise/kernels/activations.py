"""Device functions for the activations, each way."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import INTERPRETED, on_nvidia

_SIGMOID = tl.constexpr("ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;")


@triton.jit
def _sigmoid(value: tl.tensor) -> tl.tensor:
    if INTERPRETED or not on_nvidia():
        return tl.fdiv(1.0, 1.0 + tl.exp(-value))
    else:  # the same two approximations, without the ten instructions that keep results below 1e-38
        return tl.inline_asm_elementwise(_SIGMOID, "=f,f", [value * -1.4426950408889634], tl.float32, True, 1)


@triton.jit
def _normal(value: tl.tensor) -> tl.tuple:
    """The standard normal distribution's share below the value, and exp(−value² / 2).

    The tail is that exponential times a polynomial in t, fitted to within 10⁻⁸. `tl.erf` takes twice the instructions.
    """
    bell, below = tl.exp2(value * value * -0.7213475204444817), 1.0 + 0.278 * tl.abs(value)
    if INTERPRETED or not on_nvidia():
        t = 1.0 / below
    else:
        t = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [below], tl.float32, True, 1)
    tail = 0.297421835 + t * (-0.27787568 + t * (0.41703709 + t * -0.110136889))
    tail = bell * t * (0.117192209 + t * (0.0563614251 + t * tail))
    return tl.where(value < 0.0, tail, 1.0 - tail), bell


@triton.jit
def _expm1(value: tl.tensor) -> tl.tensor:
    """exp(value) − 1 for a value that is not positive. Near zero the difference would cancel, so a series serves."""
    series = 1.0 / 24 + value * (1.0 / 120 + value * (1.0 / 720 + value * (1.0 / 5040)))
    series = value + value * value * (0.5 + value * (1.0 / 6 + value * series))
    return tl.where(value > -0.4, series, tl.exp(value) - 1.0)


@triton.jit
def _mish_terms(value: tl.tensor) -> tl.tuple:
    """The value, cut off where mish has become the identity; its exponential e; and n = e·(e + 2), for which
    tanh(softplus(value)) = n / (n + 2)."""
    value = tl.minimum(value, 20.0, propagate_nan=tl.PropagateNan.ALL)
    grown = tl.exp(value)
    return value, grown, grown * (grown + 2.0)


@triton.jit
def activate(value: tl.tensor, ACT: tl.constexpr, slopes: tl.tensor = None) -> tl.tensor:
    """ACT is (name, slope), and `slopes` are a PReLU's. NaN passes through."""
    if ACT[0] == "relu":
        value = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACT[0] == "relu6":
        value = tl.clamp(value, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACT[0] == "leaky_relu":
        value = tl.where(value > 0.0, value, value * ACT[1])
    elif ACT[0] == "prelu" or ACT[0] == "prelu_shared":
        value = tl.where(value > 0.0, value, value * slopes)
    elif ACT[0] == "times":
        value *= ACT[1]
    elif ACT[0] == "silu":
        value = value * _sigmoid(value)
    elif ACT[0] == "hardswish":
        value = value * tl.minimum(tl.maximum(value + 3.0, 0.0), 6.0) * (1.0 / 6.0)
    elif ACT[0] == "gelu":
        value *= _normal(value)[0]
    elif ACT[0] == "gelu_tanh":
        value = value * _sigmoid(1.5957691216057308 * value * (1.0 + 0.044715 * value * value))
    elif ACT[0] == "mish":
        numerator = _mish_terms(value)[2]
        value *= numerator / (numerator + 2.0)
    elif ACT[0] == "elu":
        value = tl.where(value > 0.0, value, ACT[1] * _expm1(value))
    elif ACT[0] == "tanh":
        shrunk = _expm1(-2.0 * tl.abs(value))
        value = tl.where(value > 0.0, -shrunk, shrunk) / (shrunk + 2.0)
    elif ACT[0] == "sigmoid":
        value = _sigmoid(value)
    elif ACT[0] == "hardsigmoid":
        value = tl.clamp(value + 3.0, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL) * (1.0 / 6.0)
    return value


@triton.jit
def is_flat(value: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """Where a piecewise-linear activation stops or damps the gradient."""
    if ACT[0] == "relu6":
        return value * (6.0 - value) <= 0.0  # one comparison, since those have half a product's throughput
    else:
        return value <= 0.0


@triton.jit
def through_mask(gradient: tl.tensor, flat: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    if ACT[0] == "leaky_relu":
        return tl.where(flat, gradient * ACT[1], gradient)
    else:
        return tl.where(flat, 0.0, gradient)


@triton.jit
def through_activation(gradient: tl.tensor, value: tl.tensor, ACT: tl.constexpr, slopes: tl.tensor = None) -> tl.tensor:
    """The gradient at an activation's input `value`."""
    if ACT[0] == "silu":
        gate = _sigmoid(value)
        gradient *= gate * (1.0 + value * (1.0 - gate))
    elif ACT[0] == "times":
        gradient *= ACT[1]
    elif ACT[0] == "hardswish":
        gradient = tl.where(value <= -3.0, 0.0, tl.where(value < 3.0, gradient * (value * (1.0 / 3.0) + 0.5), gradient))
    elif ACT[0] == "gelu":
        share, bell = _normal(value)
        gradient *= share + 0.3989422804014327 * value * bell
    elif ACT[0] == "gelu_tanh":
        gate = _sigmoid(1.5957691216057308 * value * (1.0 + 0.044715 * value * value))
        gradient *= gate * (1.0 + value * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * value * value))
    elif ACT[0] == "mish":
        bounded, grown, numerator = _mish_terms(value)
        inverse = 1.0 / (numerator + 2.0)
        gradient *= inverse * (numerator + 4.0 * bounded * (grown * (grown + 1.0) * inverse))
    elif ACT[0] == "elu":
        gradient = tl.where(value <= 0.0, gradient * (ACT[1] * tl.exp(value)), gradient)
    elif ACT[0] == "tanh":
        gradient *= 4.0 * _sigmoid(2.0 * value) * _sigmoid(-2.0 * value)
    elif ACT[0] == "sigmoid":
        gradient *= _sigmoid(value) * _sigmoid(-value)
    elif ACT[0] == "hardsigmoid":
        gradient = tl.where(tl.abs(value) < 3.0, gradient * (1.0 / 6.0), 0.0)
    elif ACT[0] == "prelu" or ACT[0] == "prelu_shared":
        gradient = tl.where(value > 0.0, gradient, gradient * slopes)
    elif ACT[0] != "none":
        gradient = through_mask(gradient, is_flat(value, ACT), ACT)
    return gradient
