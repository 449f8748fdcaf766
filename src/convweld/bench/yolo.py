"""Ultralytics' detectors, with random weights. That package is under the AGPL, so only benchmarks import it."""

import functools
import os
import re
from typing import Any

from torch import nn

from convweld.bench.errors import require

_HEADS = re.compile(r"(v10)?(Detect|Segment|Pose|OBB)\d*")  # the others classify, or want text beside the images


def library() -> Any:
    """Left to itself it reports its use over the network, installs packages, and logs to standard output."""
    for setting, value in ("YOLO_OFFLINE", "true"), ("YOLO_AUTOINSTALL", "false"), ("YOLO_VERBOSE", "false"):
        os.environ.setdefault(setting, value)
    require("ultralytics.nn.tasks", "ultralytics", extra="bench")
    return require("ultralytics")


@functools.cache
def names() -> list[str]:
    """A file such as yolo11-seg.yaml describes a model at each of its scales: yolo11n-seg, yolo11s-seg and so on."""
    utils, found = library().utils, []
    for path in sorted((utils.ROOT / "cfg/models").rglob("*.yaml")):
        description = utils.YAML.load(path)
        _, _, head, _ = description["head"][-1]
        if _HEADS.fullmatch(head):
            family, dash, variant = path.stem.partition("-")
            scales = [""] if family[-1].isalpha() else description.get("scales", [""])
            found += [family + scale + dash + variant for scale in scales]
    return found


def create(name: str, classes: int) -> nn.Module:
    return library().nn.tasks.DetectionModel(f"{name}.yaml", nc=classes, verbose=False)
