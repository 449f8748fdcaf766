"""Regions by themselves: a single primitive on our kernels, and the schedules that were planned."""

import torch

import convweld as cw
from convweld.graph.nodes import Graph, Node
from convweld.graph.prepared import Prepared
from convweld.graph.region import Region
from convweld.runtime import plans
from tests.support.checks import backends
from tests.support.training import noise


def cached_schedules():
    return [plan.schedule for plan in plans.cache.plans() if isinstance(plan, Prepared)]


def both_ways(function, x):
    """The output, and the input's gradient."""
    x = x.detach().requires_grad_()
    out = function(x)
    return out.detach(), torch.autograd.grad(out, x, (noise(out.shape, seed=2) + 0.3).bfloat16().to(out.dtype))[0]


def alone(primitive, settings):
    region = Region(Graph((Node(primitive, {"x": "x"}, "y", settings),)))
    return lambda x: region([x], [])


def on_our_kernels(primitive, settings, x, op):
    with cw.backend("triton"), cw.record() as calls:
        found = both_ways(alone(primitive, settings), x)
    assert backends(calls, op, "forward") == backends(calls, op, "backward") == {"triton"}
    return found
