"""A matched chain as it runs: it reads the live modules at each call and hands them to the unit."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.fusion.gates import GateSlots
from convweld.fusion.match import Match
from convweld.fusion.scope import scope
from convweld.nn._layers import read_layer
from convweld.ops.common.tensors import autocast_dtype, compute_dtype
from convweld.ops.gate.problem import Gate
from convweld.ops.unit.ahead import Follower
from convweld.ops.unit.api import run_chain
from convweld.ops.unit.chain import Layer, Pattern


class Site(NamedTuple):
    """Modules are given as slots of the guards' live objects."""

    pattern: Pattern
    layers: tuple[tuple[int | None, int, bool], ...]  # convolution, norm, and whether the former pads "same"
    drop_path: int | None
    adds: bool
    gates: dict[int, GateSlots]  # by layer
    private: bool
    following: tuple[Any, ...] = ()  # see `linked`

    def modules(self, live: tuple[Any, ...]) -> tuple[Any, ...]:
        slots = [slot for layer in self.layers for slot in layer[:2] if slot is not None]
        slots += [slot for gate in self.gates.values() for slot in (gate.reduce, gate.expand)]
        return tuple(live[slot] for slot in slots)


def site_of(match: Match, channels_last: bool) -> Site:
    acts = tuple(link.act for link in match.links)
    pattern = Pattern(acts, match.shortcut is not None, match.after, match.pool, match.adds_in_place, channels_last)
    layers = tuple(
        (link.conv.slot, link.norm.slot, link.conv.detail) if link.conv else (None, link.norm.slot, False)
        for link in (*match.links, match.shortcut)
        if link
    )
    gates = {index: link.gate for index, link in enumerate(match.links) if link.gate}
    drop_path = match.drop_path.slot if match.drop_path else None
    return Site(pattern, layers, drop_path, match.added is not None, gates, match.private)


def linked(sites: Sequence[Site], matches: Sequence[Match]) -> tuple[Site, ...]:
    """The sites, each with the run of later ones whose only input is the result of the one before."""
    following: dict[Any, tuple[Site, ...]] = {}
    found = []
    for site, match in zip(reversed(sites), reversed(matches), strict=True):
        after = following.get(match.nodes[-1], ())
        if match.added in (None, match.source):
            following[match.source] = (site, *after)
        found.append(site._replace(following=after))
    return tuple(reversed(found))


def _read_layers(site: Site, live: tuple[Any, ...]) -> list[Layer]:
    layers = [read_layer(None if conv is None else live[conv], live[norm], same) for conv, norm, same in site.layers]
    for index, (reduce, expand, act, squash) in site.gates.items():
        gate = Gate(live[reduce].weight, live[reduce].bias, live[expand].weight, live[expand].bias, act, squash)
        layers[index] = Layer._make((*layers[index][:4], gate))
    return layers


def _followers(site: Site, live: tuple[Any, ...]) -> Iterator[Follower]:
    for later in site.following:
        yield Follower(later.pattern, _read_layers(later, live), later.adds, later.drop_path is not None, later.private)


def run_site(site: Site, live: tuple[Any, ...], x: Tensor, z: Any) -> Tensor:
    pattern, slots, drop_path = site[:3]
    if slots[0][0] is None and x.dim() not in (0, 1, 4) and isinstance(live[slots[0][1]], torch.nn.SyncBatchNorm):
        as_map = x.flatten(2)[..., None] if x.dim() > 2 else x[..., None, None]
        return run_site(site._replace(pattern=pattern._replace(channels_last=False)), live, as_map, z).reshape(x.shape)
    layers = _read_layers(site, live)
    sample_scale = None
    if drop_path is not None:  # the module itself draws its factors, so they are the ones that stock would draw
        dtype = compute_dtype(x.dtype, autocast_dtype(x.device.type))
        sample_scale = live[drop_path](x.new_ones((x.shape[0], 1, 1, 1), dtype=dtype))
    followers = partial(_followers, site, live)
    if scope.observer:
        with scope.observer.running(site.modules(live), site):
            return run_chain(pattern, layers, x, z, sample_scale, private=site.private, followers=followers)
    return run_chain(pattern, layers, x, z, sample_scale, private=site.private, followers=followers)
