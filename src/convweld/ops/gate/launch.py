"""A gated layer's launches. Batch norm's two finalizes run between them."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.configs import Tile
from convweld.ops.batch_norm.problem import Activation
from convweld.ops.common.sizes import alignment, ceil_div, fitting_block
from convweld.ops.common.tensors import empty_nhwc
from convweld.ops.gate import configs
from convweld.ops.gate.kernels import maps, network
from convweld.ops.gate.problem import Gate, GateProblem
from convweld.runtime.launcher import Launch

_FLOAT = torch.float32


def _over_map(kernel: Any, problem: GateProblem, tile: Tile) -> Launch:
    samples, channels, height, width = problem.norm.shape
    block_channels = fitting_block(channels, 16, tile.widest)
    block_pixels, strips = tile.elements // block_channels, samples * ceil_div(channels, block_channels)
    cuts = ceil_div(height * width, block_pixels)
    own = {"pitch": problem.table.pitch, "factors": problem.table.factors}
    if tile.programs_per_processor:
        cuts = max(1, min(cuts // 4, tile.programs_per_processor * problem.device.processors // strips, 32))
        own = {"segments": cuts, "STAGES": tile.stages if problem.device.kind == "cuda" else 1}
    return Launch(
        kernel, problem.device, (strips * cuts,), pixels=height * width, channels=channels, **own,
        ACT=tuple(problem.norm.tail.act), ALIGN=alignment(channels), BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels, num_warps=problem.device.warps(tile.threads),
    )  # fmt: skip


def _over_sums(kernel: Any, problem: GateProblem, sums: Launch, **own: Any) -> Launch:
    sizes = {name: sums.arguments[name] for name in ("pixels", "channels", "segments")}
    grid = (problem.norm.shape[0], ceil_div(problem.norm.channels, 256))
    return Launch(
        kernel, problem.device, grid, **sizes, pitch=problem.table.pitch, **own,
        BLOCK=256, num_warps=problem.device.warps(128),
    )  # fmt: skip


def _layer(kernel: Any, problem: GateProblem, inputs: int, outputs: int, **own: Any) -> Launch:
    samples, block = problem.norm.shape[0], configs.NETWORK_BLOCK
    rows, deep, wide = (ceil_div(count, block) for count in (samples, inputs, outputs))
    return Launch(
        kernel, problem.device, (rows * wide if kernel is network.gate_layer else (rows + wide) * deep,),
        samples=samples, inputs=inputs, outputs=outputs, pitch=problem.table.pitch, **own,
        TF32=problem.tf32, BLOCK=block, BLOCK_DEPTH=128, num_warps=problem.device.warps(128), num_stages=3,
    )  # fmt: skip


class Gated:
    def __init__(self, problem: GateProblem) -> None:
        self.problem = problem
        table, squash, act = problem.table, tuple(problem.squash), tuple(problem.act)
        first = {"inputs": problem.norm.channels, "outputs": problem.hidden, "source": 0, "target": table.reduced}
        second = {"inputs": problem.hidden, "outputs": first["inputs"], "source": table.hidden, "target": table.logits}
        self._table_shape = (problem.norm.shape[0], table.pitch)

        self._squeeze = _over_map(maps.gate_sums, problem, configs.sums_tile(problem))
        self._mean = _over_sums(network.gate_merge, problem, self._squeeze, logits=table.logits, SQUASH=squash)
        self._reduce = _layer(network.gate_layer, problem, **first, activated=table.hidden, ACT=act)
        self._expand = _layer(network.gate_layer, problem, **second, activated=table.factors, ACT=squash)
        self._apply = _over_map(maps.gate_apply, problem, configs.elementwise_tile(problem, False))

        self._sums = _over_map(maps.gate_sums, problem, configs.sums_tile(problem))
        self._at_logits = _over_sums(network.gate_merge, problem, self._sums, logits=table.logits, SQUASH=squash)
        backward = network.gate_layer_gradients
        self._through_expand = _layer(backward, problem, **second, before=table.reduced, BEFORE=act)
        self._through_reduce = _layer(backward, problem, **first, before=0, BEFORE=tuple(Activation()))
        self._norm_sums = _over_sums(network.gate_norm_sums, problem, self._sums, factors=table.factors)
        self._gradient = _over_map(maps.gate_input_gradient, problem, configs.elementwise_tile(problem, True))

    def _blank_sums(self, like: Tensor, launch: Launch, kinds: int) -> Tensor:
        samples, channels = self.problem.norm.shape[:2]
        return like.new_empty((samples, launch.arguments["segments"], kinds, channels), dtype=_FLOAT)

    def apply(self, y: Tensor, statistics: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
        """The output, and the table of the small network's values."""
        sums, values = self._blank_sums(y, self._squeeze, 1), y.new_empty(self._table_shape, dtype=_FLOAT)
        self._squeeze(y, statistics, None, sums)
        self._mean(sums, values, None)
        self._reduce(values, gate.reduce_weight, gate.reduce_bias)
        self._expand(values, gate.expand_weight, gate.expand_bias)
        out = empty_nhwc(self.problem.norm.shape, self.problem.norm.out_dtype, y.device)
        self._apply(y, statistics, values, out)
        return out, values

    def through_network(
        self, gradient: Tensor, y: Tensor, statistics: Tensor, values: Tensor, gate: Gate
    ) -> tuple[list[Tensor | None], Tensor, Tensor]:
        """The gradients of the gate's four parameters, the table of its values' gradients, and the norm's sums."""
        sums, gradients = self._blank_sums(y, self._sums, 5), torch.empty_like(values)
        found = [None if given is None else torch.empty_like(given) for given in gate[:4]]
        norm_sums = values.new_empty((len(values), 2, self.problem.norm.channels))
        self._sums(y, statistics, gradient, sums)
        self._at_logits(sums, values, gradients)
        self._through_expand(values, gradients, gate.expand_weight, *found[2:])
        self._through_reduce(values, gradients, gate.reduce_weight, *found[:2])
        self._norm_sums(sums, values, gradients, norm_sums)
        return found, gradients, norm_sums

    def input_gradient(
        self, gradient: Tensor, y: Tensor, statistics: Tensor, values: Tensor, gradients: Tensor, terms: Tensor | None
    ) -> Tensor:
        at_y = torch.empty_like(y)
        self._gradient(gradient, y, statistics, values, gradients, terms, at_y)
        return at_y
