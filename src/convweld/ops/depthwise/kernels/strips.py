"""How the sliding kernels read a feature map.

A lane owns a strip of one image, TILE.width outputs wide, for one or two channels, and walks down it in steps. A value
here is a [lanes, channels] tile, and a row is a tuple of them, one a column. Channels-last puts neighbouring threads on
neighbouring channels; NCHW has one channel a program, and puts them on neighbouring strips. A dilated axis is
`dilation` interleaved dense ones, each with strips of its own, and `residue` says which one the rows belong to.

ROWS and COLUMNS are `problem.Axis` records, and TILE is a `configs.Strip`. Strides count pixels.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import INTERPRETED, on_nvidia, pitch_of

_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }")


@triton.constexpr_function
def _load_assembly(bits: int) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b{bits} $0, 0; @p ld.global.b{bits} $0, [$1]; }}"


@triton.jit
def load_or_zero(at: tl.tensor, mask: tl.tensor, UNROLLED: tl.constexpr) -> tl.tensor:
    """A masked load, of one element a thread if UNROLLED. That is for a kernel with a hundred loads and thousands of
    multiply-adds. Triton's coalescing pass would take most of a minute over those, so it is shown only assembly."""
    if INTERPRETED or not UNROLLED or not on_nvidia():
        return tl.load(at, mask=mask, other=0)
    else:
        dtype: tl.constexpr = at.dtype.element_ty
        CODE: tl.constexpr = _load_assembly(dtype.primitive_bitwidth)
        operands = [at.to(tl.int64), mask.to(tl.int32)]
        if dtype.primitive_bitwidth == 16:
            bits = tl.inline_asm_elementwise(CODE, "=h,l,r", operands, tl.int16, False, 1)
        elif dtype.primitive_bitwidth == 32:
            bits = tl.inline_asm_elementwise(CODE, "=r,l,r", operands, tl.int32, False, 1)
        else:
            bits = tl.inline_asm_elementwise(CODE, "=l,l,r", operands, tl.int64, False, 1)
        return bits.to(dtype, bitcast=True)


@triton.jit
def as_words(pointer: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Pairs of 16-bit channels are loaded as words, which stay packed in one register until they are used."""
    if TILE.pack == 2:
        return pointer.to(tl.pointer_type(tl.int32))
    else:
        return pointer


@triton.jit
def halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """The two 16-bit numbers in each word, in float32."""
    if dtype == tl.bfloat16:
        low, high = (words << 16).to(tl.float32, bitcast=True), (words & -0x10000).to(tl.float32, bitcast=True)
    else:
        low = words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def widen(words: tl.tensor, dtype: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    if TILE.pack == 1:
        return words.to(tl.float32)
    else:
        low, high = halves(words, dtype)
        return tl.reshape(tl.join(low, high), (TILE.lanes, TILE.channels))


@triton.jit
def widen_row(row: tl.tuple, dtype: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(len(row)):
        values += (widen(row[column], dtype, TILE),)
    return values


@triton.jit
def program_share(blocks: tl.tensor, parts: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's block of channels and its part of the items. Programs that share cache lines run side by side."""
    if TILE.channels_last or ROWS.dilation == 1:
        return tl.program_id(0) % blocks, tl.program_id(0) // blocks
    else:
        return tl.program_id(0) // parts, tl.program_id(0) % parts


@triton.jit
def locate_strips(lane: tl.tensor, strips: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Each lane's image, first output column and first loaded input column. An image has `strips` lanes."""
    strip = lane % strips
    column = strip % COLUMNS.dilation + strip // COLUMNS.dilation * (TILE.width * COLUMNS.dilation)
    return lane // strips, column, column * COLUMNS.down // COLUMNS.up + (TILE.first - COLUMNS.lead)


@triton.jit
def strip_of(
    pointer: tl.tensor,
    shape: tl.tuple,
    image: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    PACK: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    OUT_PITCH: tl.constexpr = 0,
) -> tl.tuple:
    """Each strip's address in row 0, its column, the pixels from there to the edge, and the column and row steps."""
    images, channels, width, image_stride, channel_stride, row_stride = shape
    channel = block * (TILE.channels // PACK) + tl.arange(0, TILE.channels // PACK)[None, :]
    pixel = image * image_stride + column
    if TILE.channels_last:
        pitch = pitch_of(channels, OUT_PITCH) // PACK
        start, present = pointer + (pixel * pitch + channel), channel < channels // PACK
    else:
        pitch = 1
        start, present = pointer + (pixel + channel * channel_stride), channel < channels
    room = tl.where(present & (image < images), width - column, 0)
    return start, column, room, pitch * COLUMNS.dilation, pitch * row_stride


@triton.jit
def load_row(
    strip: tl.tuple,
    row: tl.tensor,
    wanted: tl.tensor,
    COUNT: tl.constexpr,
    HALO: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLLED: tl.constexpr = False,
) -> tl.tuple:
    """COUNT columns of one row. The strip starts at most HALO pixels left of the image."""
    start, first, room, column_step, row_step = strip
    at, room = start + row * row_step, tl.where(wanted, room, 0)
    values: tl.tuple = ()
    for column in tl.static_range(COUNT):
        mask = room > column * COLUMNS.dilation
        if column * COLUMNS.dilation < HALO:
            mask &= first >= -column * COLUMNS.dilation
        values += (load_or_zero(at + column * column_step, mask, UNROLLED),)
    return values


@triton.jit
def load_step(
    strip: tl.tuple, step: tl.tensor, bounds: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The `ROWS.down` input rows of one step down the strip; zeros in the padding and from step `end` on."""
    residue, end, height = bounds
    rows: tl.tuple = ()
    for index in tl.static_range(ROWS.down):
        row = residue - ROWS.lead + (step * ROWS.down + index) * ROWS.dilation
        wanted = (row >= 0) & (row < height) & (step < end)
        rows += (load_row(strip, row, wanted, TILE.loads, COLUMNS.lead - TILE.first, COLUMNS),)
    return rows


@triton.jit
def prefetch_row(strip: tl.tuple, row: tl.tensor, wanted: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> None:
    """Ask NVIDIA's L2 cache for COUNT columns of a row. Eight threads share a sector, so each names another column."""
    start, _, room, column_step, row_step = strip
    for base in tl.static_range(0, COUNT, 8):
        column = FIRST + base + tl.arange(0, start.shape[1])[None, :] % 8
        address = (start + column * column_step + row * row_step).to(tl.int64)
        mask = (wanted & (room > column) & (column < FIRST + COUNT)).to(tl.int32)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, mask], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_step(
    strip: tl.tuple, step: tl.tensor, bounds: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """The columns that `load_step` will want and that no neighbouring strip asks for. Axes are not dilated."""
    _, end, height = bounds
    for index in tl.static_range(ROWS.down):
        row = step * ROWS.down + index - ROWS.lead
        wanted = (row >= 0) & (row < height) & (step < end)
        prefetch_row(strip, row, wanted, COLUMNS.lead - TILE.first, TILE.width * COLUMNS.down // COLUMNS.up)


@triton.jit
def steps_inside(residue: tl.tensor, height: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The range of steps that hold more than padding."""
    above = tl.cdiv(tl.maximum(ROWS.lead - residue, 0), ROWS.dilation)
    below = tl.cdiv(tl.maximum(height + ROWS.lead - residue, 0), ROWS.dilation)
    return above // ROWS.down, tl.cdiv(below, ROWS.down)
