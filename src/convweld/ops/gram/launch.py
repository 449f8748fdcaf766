"""A Gram layer's plans. Batch norm's finalize follows the first."""

import torch

from convweld.ops.common.sizes import alignment, ceil_div, power_of_two
from convweld.ops.conv import configs as conv_configs
from convweld.ops.conv import launch as conv_launch
from convweld.ops.conv.parts import parts_form, sum_of_parts
from convweld.ops.gram import configs
from convweld.ops.gram.kernels import backward, direct, forward, smooth
from convweld.ops.gram.problem import BLOCK, GramProblem
from convweld.ops.norm.launch import PARAMETER_GRADIENTS
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import Form, map_form, table_form
from convweld.runtime.steps import Length, Plan, Step


def _sizes(problem: GramProblem) -> dict[str, int]:
    return {"rows": problem.norm.rows, "channels": problem.channels, "filters": problem.filters}


def _whole_row(problem: GramProblem) -> int:
    return max(16, power_of_two(problem.channels))


def _has_units(problem: GramProblem) -> bool:
    return problem.dtype == torch.float16


def moments(problem: GramProblem) -> Plan:
    """The moments of the y that is never stored, and what backward needs of them."""
    device, rows, channels, filters = problem.device, problem.norm.rows, problem.channels, problem.filters
    tile = configs.gram_tile(problem)
    tiles = ceil_div(channels, tile.rows) ** 2
    parts = conv_configs.parts(problem.conv, tile, tiles, ceil_div(rows, 4 * tile.depth))
    products = Launch(
        forward.fold_gram, device, (tiles, parts), rows=rows, channels=channels, ONE_TILE=tiles == 1,
        ALIGN=alignment(channels), BLOCK_ROWS=tile.depth, BLOCK_CHANNELS=tile.rows,
        **conv_launch.options(problem.conv, tile),
    )  # fmt: skip
    total = sum_of_parts(device, parts, table_form(channels + 1, channels, 1, 1))
    grid = (ceil_div(filters, BLOCK), ceil_div(channels, BLOCK))
    small = {**_sizes(problem), "ALIGN": alignment(channels), "BLOCK": BLOCK, "num_warps": device.warps(128)}
    project = Launch(
        forward.fold_moments, device, grid, **small | {"num_warps": device.warps(64)},
        PRECISION="tf32x3" if device.capability else "ieee",
    )  # fmt: skip
    shares = min(ceil_div(2 * device.processors, grid[0]), ceil_div(rows, 64))
    again = Launch(
        direct.fold_direct_products, device, (grid[0], shares), **small,
        BLOCK_ROWS=64, BLOCK_CHANNELS=_whole_row(problem),
    )  # fmt: skip
    mend = Launch(direct.fold_direct_moments, device, grid, **small, parts=shares)
    buffers = {
        "parts": table_form(parts, channels + 1, channels),
        "gram": table_form(channels + 1, channels),
        "moments": table_form(grid[1], 3, filters),
        "spread": problem.spread,
        "least": table_form(filters),
        "lost": problem.lost,
        "products": table_form(shares, filters, channels),
    }
    writes = ("moments", "spread")
    steps = (
        Step(products, ("x", "parts")),
        Step(total, ("parts", "gram")),
        Step(project, ("gram", "w", *writes, "least")),
        Step(again, ("x", "w", *writes, "least", "lost", "products", "eps")),
        Step(mend, ("lost", "products", "w", *writes)),
    )
    return Plan("fold_moments", ("x", "w", "eps"), (*writes, "lost"), buffers, steps)


def _through_activation(problem: GramProblem) -> Step:
    tile = configs.smooth_tile(problem)
    tiles = ceil_div(problem.filters, tile.rows)
    parts = conv_configs.parts(problem.conv, tile, tiles, ceil_div(problem.norm.rows, 4 * tile.depth))
    launch = Launch(
        smooth.fold_through_activation, problem.device, (tiles, parts), rows=problem.norm.rows, filters=problem.filters,
        ACT=tuple(problem.norm.tail.after), CHANNELS=problem.channels, STAGES=tile.stages, BLOCK_ROWS=tile.depth,
        BLOCK_FILTERS=tile.rows, BLOCK_CHANNELS=tile.columns, **conv_launch.options(problem.conv, tile),
    )  # fmt: skip
    return Step(launch, ("x", "w", "statistics", "gradient", "dy", "parts", "sums"))


def weight_gradient(problem: GramProblem) -> Plan:
    """From the masked gradient `dy`: the parameters' gradients, and the matrix and terms for the input's.

    After a smooth activation it first makes `dy` from the output's `gradient`.
    """
    conv, channels, filters, whole_row = problem.conv, problem.channels, problem.filters, _whole_row(problem)
    products = _through_activation(problem) if problem.is_smooth else conv_launch.weight_products(conv)
    parts = products.run.grid[1]
    finish = Launch(
        backward.fold_weight_gradient, problem.device, (filters,), **_sizes(problem),
        filter_stride=conv.weight_strides[0], channel_stride=conv.weight_strides[1], ALIGN=alignment(channels),
        BLOCK_PARTS=4096 // whole_row, BLOCK_CHANNELS=whole_row, num_warps=problem.device.warps(64),
    )  # fmt: skip
    buffers = {
        "parts": parts_form(conv, parts, (1, channels)),
        "sums": table_form(parts, filters),
        "matrix": table_form(filters + 2 * channels, channels, dtype=problem.dtype),
        "dw": Form(conv.weight, conv.weight_strides, conv.weight_dtype),
    }
    steps = [products]
    if problem.norm.settings.batch_statistics:
        buffers["terms"] = table_form(2 * filters + channels)
        again = Launch(
            direct.fold_direct_gradient, problem.device, (ceil_div(filters, BLOCK), parts), **_sizes(problem),
            ALIGN=alignment(channels, filters), BLOCK=BLOCK, BLOCK_ROWS=64, BLOCK_CHANNELS=whole_row,
            num_warps=problem.device.warps(128),
        )  # fmt: skip
        steps.append(Step(again, ("x", "dy", "lost", "parts")))
    reads, writes = ("w", "statistics", "spread"), ("matrix", "terms", "dw", *PARAMETER_GRADIENTS)
    finished = (None, *writes[1:]) if _has_units(problem) else writes  # the data gradient then fills the matrix
    steps.append(Step(finish, ("parts", "sums", *reads, *finished, Length("parts"))))
    return Plan("fold_weight_gradient", ("x", "dy", *reads, "lost", "gradient"), writes, buffers, tuple(steps))


def data_gradient(problem: GramProblem) -> Plan:
    """Completes the matrix and the terms in place, and then multiplies."""
    device, channels, filters = problem.device, problem.channels, problem.filters
    buffers, steps = {"dx": map_form(problem.conv.input, problem.dtype, problem.conv.pitch)}, []
    if _has_units(problem):
        buffers["units"] = table_form(2, channels)
        in_units = Launch(
            backward.fold_matrix_in_units, device, (ceil_div(channels, 8),), channels=channels, filters=filters,
            ALIGN=alignment(channels), BLOCK_FILTERS=512, BLOCK_COLUMNS=8, num_warps=device.warps(256),
        )  # fmt: skip
        steps.append(Step(in_units, ("w", "statistics", "matrix", "units")))
    if problem.norm.settings.batch_statistics:
        correction = Launch(
            backward.fold_correction, device, (ceil_div(channels, 16),), channels=channels, filters=filters,
            ALIGN=alignment(channels), BLOCK_FILTERS=64 if device.shared_bytes > 200 * 1024 else 16,
            BLOCK_CHANNELS=_whole_row(problem), BLOCK_COLUMNS=16, num_warps=device.warps(128), num_stages=3,
        )  # fmt: skip
        steps.append(Step(correction, ("w", "spread", "matrix", "terms", "units")))
    tile = configs.data_gradient_tile(problem)
    programs = ceil_div(problem.norm.rows, tile.rows) * ceil_div(channels, tile.columns)
    product = Launch(
        backward.fold_data_gradient, device, (programs,), **_sizes(problem), OUT_PITCH=problem.conv.pitch,
        ALIGN=alignment(channels, filters), BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, BLOCK_DEPTH=tile.depth,
        **conv_launch.options(problem.conv, tile),
    )  # fmt: skip
    steps.append(Step(product, ("dy", "x", "matrix", "terms", "units", "onto", "dx")))
    reads = ("dy", "x", "matrix", "terms", "onto", "w", "spread", "statistics")
    return Plan("fold_data_gradient", reads, ("dx",), buffers, tuple(steps))
