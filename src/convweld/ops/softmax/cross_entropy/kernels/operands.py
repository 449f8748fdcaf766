"""What both directions read: labels, masses, and the operands' strides."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned
from convweld.ops.softmax.kernels.tiles import make_operand


@triton.jit
def read_label(
    label_at: tl.tensor, weight_ptr: tl.tensor, live: tl.tensor, classes: tl.tensor, ignored: tl.tensor
) -> tl.tuple:
    """Each row's class or −1, whether the row counts, and its class's weight: NaN for a label out of range."""
    label = tl.load(label_at, live, other=0).to(tl.int64)
    counts = live & (label != ignored)
    valid = counts & (label >= 0) & (label < classes)
    weight = tl.where(valid, 1.0, tl.where(counts, float("nan"), 0.0))
    if weight_ptr is not None:
        weight *= tl.load(weight_ptr + label, valid, other=0.0).to(tl.float32)
    return tl.where(valid, label, -1).to(tl.int32), counts, weight


@triton.jit
def read_masses(
    masses: tl.tuple, probability_at: tl.tensor, classes: tl.tensor, mask: tl.tensor, LABELS: tl.constexpr
) -> tl.tensor:
    """The masses of a tile whose elements belong to these classes. They are zero outside the mask."""
    found = tl.where(mask, masses[2], 0.0)
    if not LABELS:
        found += masses[1] * tl.load(probability_at, mask, other=0.0).to(tl.float32)
    if masses[0] is not None:
        found *= tl.load(masses[0] + classes, mask, other=0.0).to(tl.float32)
    return found


@triton.jit
def row_sizes(rows: tl.tensor, inner: tl.tensor, classes: tl.tensor, F: tl.constexpr) -> tl.tuple:
    length = aligned(classes.to(F.index), F.step_align)
    return aligned(rows.to(F.index), F.row_align), aligned(inner.to(F.index), F.row_align), length, length


@triton.jit
def class_operand(
    pointer: tl.tensor, outer: tl.tensor, inner: tl.tensor, step: tl.tensor, UNIT: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    return make_operand(pointer, (outer, inner, step, step), UNIT, F)  # one axis of classes is never folded
