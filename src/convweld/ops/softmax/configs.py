"""Rules that choose a schedule and a tile. Lengths fall into two buckets an octave, and counts of rows into none."""

import math
from dataclasses import dataclass, replace

import torch

from convweld.ops.common.sizes import ceil_div, power_of_two
from convweld.ops.softmax.problem import Geometry, Problem

_LINE = 128  # bytes in a cache line
_RESIDENT = 16384  # the longest row that a program holds while others on its processor still have registers
_RESIDENT_BYTES = 64 * 1024
_PROGRAMS = 4  # of 256 threads on each processor keep device memory busy


@dataclass(frozen=True)
class Access:
    """How wide the loads and stores may be."""

    units: dict[str, str]  # for each operand, which of its strides is 1: "step", "inner" or ""
    step_align: int  # elements to a vector along a row
    row_align: int  # elements to a vector across rows
    peel: int  # elements to a vector in the body of a peeled row; 0 if rows are not peeled
    vector: int  # elements in 16 bytes
    across: bool  # whether a warp should lie across rows rather than along one


@dataclass(frozen=True)
class Config:
    # "resident", "staggered"; "streamed": one program goes over its rows twice; "split": one launch sums parts of rows
    # and a second finishes them; "mapped": logsumexp's backward, which needs no sum.
    schedule: str
    rows: int
    block: int
    chunks: int
    threads: int
    parts: int | None = 1  # the most programs that share a row; None for one to each block·chunks elements
    slack: int = 0  # how many more staggered programs than a row has parts start between a part's sum and its finish


def access(problem: Problem, geometry: Geometry) -> Access:
    operands = problem.whole_operands
    strides = {name: geometry.strides[name] for name in operands}
    vector = 16 // max(operand.dtype.itemsize for operand in operands.values())
    units = {
        name: "step" if found.step == 1 else "inner" if found.inner == 1 else "" for name, found in strides.items()
    }
    along = [strides[name] for name in operands if units[name] == "step"]
    beside = [strides[name] for name in operands if units[name] == "inner"]
    step_align = math.gcd(
        vector, geometry.span, *(s for found in along for s in (found.outer, found.inner, found.fold))
    )
    row_align = math.gcd(
        vector, geometry.inner, *(s for found in beside for s in (found.outer, found.fold, found.step))
    )
    in_phase = len({(found.outer % vector, found.inner % vector) for found in along}) == 1
    peeled = (
        step_align < vector
        and len(along) == len(operands)
        and in_phase
        and geometry.span == geometry.length >= 8 * vector
        and all(operand.aligned for operand in operands.values())
    )
    # Vectors narrower than the widest are not worth a compilation of their own along a row.
    step_align = vector if along and step_align == vector else 1
    across = geometry.inner > 1 and any(found.inner == 1 or 0 < found.inner < found.step for found in strides.values())
    return Access(units, step_align, row_align if beside else 1, vector if peeled else 0, vector, across)


def _trim(chunks: int, block: int, length: int) -> int:
    """Leave out the last quarter of the tiles if the row does not reach it."""
    return chunks * 3 // 4 if chunks >= 4 and 4 * length <= 3 * chunks * block else chunks


def _short_rows(problem: Problem, length: int, access: Access) -> Config:
    """Up to 64 elements that allow no vectors. Few threads to a row make its sum cheap, and many make stores whole."""
    capacity = max(power_of_two(length), 8)
    if problem.reduces or access.units["result"] != "step":
        block = max(capacity // 8, 2)
    else:
        block = capacity if problem.backward else max(capacity // 4, 8)
    chunks = capacity // block
    return Config("resident", 2048 // capacity * (2 if chunks > 4 else 1), block, _trim(chunks, block, length), 128)


def _resident_rows(problem: Problem, length: int, access: Access) -> Config | None:
    vector = access.vector
    if access.peel:
        length = length // vector * vector
    elif access.step_align == 1 and length <= 64:
        return _short_rows(problem, length, access)
    if length > (_RESIDENT // 2 if problem.reduces or vector == 2 else _RESIDENT):
        return None
    capacity = max(power_of_two(length), 2 * vector)
    # A thread takes four vectors, or eight of the longest rows. A store must fill a 32-byte sector.
    fewest, most = (1, 128) if problem.reduces else (2, 512)
    block = min(max(capacity // 4, fewest * vector), most * vector)
    threads = max(128, block // vector)
    return Config("resident", threads * vector // block, block, _trim(capacity // block, block, length), threads)


def _resident_columns(problem: Problem, geometry: Geometry, access: Access) -> Config | None:
    length, size = geometry.length, 16 // access.vector
    if length <= 64 and "step" in access.units.values():  # one operand is channels-last, and another is not
        return _short_rows(problem, length, access)
    if length <= 32:  # a thread holds whole rows, and no sum crosses threads
        return Config("resident", 128 * max(4 // size, 1), 1, _trim(max(power_of_two(length), 4), 1, length), 128)
    capacity = power_of_two(length)
    rows = min(
        _LINE // size, power_of_two(geometry.inner), max(_RESIDENT_BYTES // (capacity * size), _LINE // 2 // size)
    )
    if rows * capacity * size > _RESIDENT_BYTES:
        return None
    threads = max(rows * capacity // 64, 32)  # few, since each warp adds a partial sum for every row
    return Config("resident", rows, capacity // 4, _trim(4, capacity // 4, length), threads)


def _streamed_columns(problem: Problem, geometry: Geometry, access: Access) -> Config | None:
    """For a sum over a hundred or two 16-bit channels, one warp a program, so that no sum crosses warps."""
    is_wide = access.vector == access.row_align == 8 and geometry.inner >= 128
    fills_the_gpu = geometry.rows >= 1024 * problem.device.processors and problem.device.warp_size == 32
    takes = problem.reduces and 64 < geometry.length <= 256 and is_wide and fills_the_gpu
    return Config("streamed", 128, 2, 5, 32) if takes else None


def _long_rows(problem: Problem, geometry: Geometry, access: Access) -> Config:
    device, vector = problem.device, access.vector
    row_bytes = geometry.length * 16 // vector

    def tile(schedule: str, threads: int, parts: int | None = 1, slack: int = 0) -> Config:
        return Config(schedule, 1, threads * vector, 4, threads, parts, slack)

    parts = min(_PROGRAMS * device.processors // geometry.rows, 512)
    if problem.reduces:
        if parts > 1 and row_bytes > _RESIDENT_BYTES:
            return tile("split", 256, parts)
        return tile("streamed", 128 if parts == 0 and row_bytes < 2 * _RESIDENT_BYTES else 256)
    if row_bytes <= _RESIDENT_BYTES:
        return tile("streamed", 512)
    # Staggering waits on other programs through an L2 cache that all processors share, which AMD's GPUs lack.
    can_stagger = device.kind != "hip" and problem.dtype != torch.float64 and row_bytes <= device.l2_bytes // 12
    if can_stagger and geometry.rows * row_bytes > device.l2_bytes // 4:
        threads = 256 if problem.backward or row_bytes > 16 * _RESIDENT_BYTES else 128
        return tile("staggered", threads, None, device.processors * 512 // threads)
    return tile("split", 256, parts) if parts > 1 else tile("streamed", 512)


def _long_columns(problem: Problem, geometry: Geometry, access: Access) -> Config:
    rows = min(_LINE * access.vector // 16, power_of_two(geometry.inner))
    room = _PROGRAMS * problem.device.processors // ceil_div(geometry.rows, rows)
    parts = min(room, 4096 // rows, 512)  # a finishing program holds the partial sums of all its rows
    threads = 1024 if room > 2 * parts else 256 if parts > 1 or problem.reduces else 512
    return Config(
        "split" if parts > 1 else "streamed", rows, threads * access.vector // rows, 4, threads, max(parts, 1)
    )


def choose(problem: Problem, geometry: Geometry, access: Access, *, few_programs: bool = False) -> Config:
    """A kernel with a few programs a processor, as cross-entropy's forward is, needs several warps in each."""
    if access.across:
        config = None if few_programs else _streamed_columns(problem, geometry, access)
        config = config or _resident_columns(problem, geometry, access) or _long_columns(problem, geometry, access)
    else:
        config = _resident_rows(problem, geometry.length, access) or _long_rows(problem, geometry, access)
    if problem.op == "logsumexp" and problem.backward:
        return replace(config, schedule="mapped", parts=None)
    return config
