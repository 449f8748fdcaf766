"""Which share of real models' batch norms fuses, and whether the fused models still compute what stock does.

It runs on the CPU in float64, where any difference beyond rounding is a fault in tracing or matching.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convweld.bench import results, tasks, zoo
from convweld.bench.errors import SetupError, require, summary
from convweld.bench.step import steadied
from convweld.fusion.api import explain, fuse
from convweld.runtime.torch_compat import tree_leaves

_TOLERANCE = 1e-6
_MOST_PARAMETERS = 150e6  # two copies with their gradients, in float64, take 32 bytes a parameter
_SIDE = 64
_FIXED_SIDES = {"inception": 139, "vit_": 224, "maxvit": 224, "levit": 224, "pnasnet": 139, "efficientvit_m": 224}
_TIMM = (
    "convmixer_768_32", "convnext_atto", "cspresnet50", "darknet53", "densenet121", "dla34", "dpn68", "ecaresnet26t",
    "edgenext_xx_small", "efficientnet_b0", "efficientvit_b0", "fastvit_t8", "ghostnet_050", "ghostnetv2_100",
    "hgnetv2_b0", "hrnet_w18_small", "inception_next_atto", "inception_v4", "lcnet_050", "legacy_xception",
    "levit_conv_128s", "mixnet_s", "mobilenetv3_small_100", "mobilenetv4_conv_small", "mobileone_s0", "mobilevit_xxs",
    "nf_resnet26", "pnasnet5large", "regnety_002", "regnetz_005", "repvgg_a0", "repvit_m0_9", "res2net50_26w_4s",
    "resnest14d", "resnet26d", "resnetv2_50", "rexnet_100", "selecsls42", "seresnet18", "skresnet18", "starnet_s050",
    "tf_efficientnet_b0", "tresnet_m", "vovnet39a",
)  # fmt: skip


class Subject(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    outputs: Callable[[nn.Module, Tensor], Any] = lambda model, images: model(images)


def _transformers_resnet() -> nn.Module:
    library = require("transformers")
    torch.manual_seed(0)
    return steadied(library.ResNetForImageClassification(library.ResNetConfig()).train())


def _classifier(name: str) -> Subject:
    return Subject(name, lambda: steadied(zoo.create(name, classes=10)))


_OTHERS = (
    Subject(
        "fasterrcnn_resnet50_fpn",
        functools.partial(tasks.faster_rcnn, _SIDE, box_batch_size_per_image=16),
        lambda model, images: model(list(images), tasks.boxes(images)),
    ),
    Subject("deeplabv3_resnet50", tasks.deeplab),
    Subject("transformers/resnet", _transformers_resnet, lambda model, images: model(images).logits),
)


def _subjects(names: Sequence[str]) -> Iterator[Subject]:
    others = {subject.name: subject for subject in _OTHERS}
    if not names:
        models = require("torchvision").models
        small = filter(_is_small, models.list_models(module=models))
        names = [*small, *others, *(f"timm/{name}" for name in _TIMM)]
    for name in names:
        if name not in others:
            zoo.check_name(name)
    return (others.get(name) or _classifier(name) for name in names)


def _is_small(name: str) -> bool:
    return require("torchvision").models.get_model_weights(name).DEFAULT.meta["num_params"] <= _MOST_PARAMETERS


def _step(subject: Subject, model: nn.Module, images: Tensor) -> dict[str, list[Tensor]]:
    torch.manual_seed(1)
    outputs = tree_leaves(subject.outputs(model, images))
    torch.stack([output.sin().sum() for output in outputs]).sum().backward()
    gradients = [found.grad if found.grad is not None else torch.zeros_like(found) for found in model.parameters()]
    return {"outputs": outputs, "gradients": gradients, "buffers": list(model.buffers())}


@torch.no_grad()
def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's. One that is all rounding noise, as a bias's gradient before a norm is, counts as small."""
    sizes = [float(tensor.double().norm()) for tensor in expected]
    floor = 1e-6 * max(sizes, default=0) + 1e-300
    gaps = [float((ours.double() - stock.double()).norm()) for ours, stock in zip(found, expected, strict=True)]
    return float(torch.tensor([0.0, *(gap / max(size, floor) for gap, size in zip(gaps, sizes, strict=True))]).max())


def measure(subject: Subject) -> dict[str, Any]:
    stock, short_name = subject.build().double(), subject.name.rpartition("/")[2]
    side = next((side for prefix, side in _FIXED_SIDES.items() if short_name.startswith(prefix)), _SIDE)
    images = torch.randn(3, 3, side, side, dtype=torch.float64)
    fused = fuse(copy.deepcopy(stock))
    found, expected = _step(subject, fused, images), _step(subject, stock, images)
    errors = {kind: _error(found[kind], expected[kind]) for kind in expected}
    bounds = dict.fromkeys(errors, _TOLERANCE)
    if max(errors.values()) > _TOLERANCE:
        # A model that amplifies rounding, or computes a part in float32, differs from itself between the two layouts.
        twin = subject.build().double().to(memory_format=torch.channels_last)
        control = _step(subject, twin, images.contiguous(memory_format=torch.channels_last))
        bounds = {kind: max(_TOLERANCE, 2 * _error(control[kind], expected[kind])) for kind in errors}
    wrong = [f"{kind} differ by {error:.1g}" for kind, error in errors.items() if not error <= bounds[kind] < 1e-3]
    report = explain(fused)
    return {"model": subject.name, "norms": report.norms, "fused_norms": report.fused_norms, "faults": wrong}


def run(command: str, names: Sequence[str] = (), log: Callable[[str], None] = lambda line: None) -> dict[str, Any]:
    rows = []
    for subject in _subjects(names):
        try:
            row = measure(subject)
        except SetupError:
            raise
        except Exception as error:  # one model's failure must not cost the rest
            row = {"model": subject.name, "norms": 0, "fused_norms": 0, "faults": [summary(error)]}
        log(f"{subject.name}: {'; '.join(row['faults']) or _share(row)}")
        rows.append(row)
    return results.report("coverage", command, rows, device="cpu")


def faults(report: dict[str, Any]) -> list[str]:
    return [f"{row['model']}: {fault}" for row in report["rows"] for fault in row["faults"]]


def _share(row: dict[str, Any]) -> str:
    return f"{row['fused_norms']} of {row['norms']}" if row["norms"] else "no batch norms"


def table(report: dict[str, Any]) -> str:
    """Models with the same result share a line."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for row in report["rows"]:
        source, _, name = row["model"].rpartition("/")
        share = "All" if 0 < row["fused_norms"] == row["norms"] else _share(row).capitalize()
        key = source or "torchvision", share, "**no**" if row["faults"] else "yes"
        groups.setdefault(key, []).append(f"{name} ({row['norms']})" if share == "All" else name)
    lines = [[*key, ", ".join(names)] for key, names in sorted(groups.items())]
    return results.markdown(report, ["Source", "Norms fused", "Equals stock", "Models (norms)"], lines)
