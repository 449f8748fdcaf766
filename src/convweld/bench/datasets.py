"""Images to train on: scikit-learn's digits, Fashion-MNIST, or a folder with a sub-folder for each class."""

import gzip
import os
import random
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.bench.errors import SetupError, require, summary

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
# Editors, archivers and storage servers keep files with an image's suffix in folders with such names.
_NOT_DATA = (".", "@eaDir", "@Recycle", "#recycle", "__MACOSX")
_WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))


class Dataset(NamedTuple):
    """Shuffled, with the held-out images first."""

    images: Tensor  # uint8, (count, size, size, 3)
    labels: Tensor
    classes: int
    test_split: int = 0  # the held-out count, where the data set fixes one

    @property
    def held_out(self) -> int:
        return self.test_split or max(1, len(self.labels) // 5)

    @property
    def training(self) -> int:
        return len(self.labels) - self.held_out


def digits(size: int) -> Dataset:
    found = require("sklearn.datasets", "scikit-learn").load_digits()
    order = torch.randperm(len(found.target), generator=torch.Generator().manual_seed(0))
    grey = torch.from_numpy(found.images).float()[order, None] * (255 / 16)
    grey = F.interpolate(grey, size=(size, size), mode="bilinear").round_().to(torch.uint8)
    return Dataset(grey[:, 0, :, :, None].expand(-1, -1, -1, 3), torch.from_numpy(found.target).long()[order], 10)


def fashion_mnist(root: Path) -> Dataset:
    """From the four gzipped IDX files in which it is published. Its test images are the held-out ones."""

    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((root / name).read_bytes())), dtype=torch.uint8)[header:]

    try:
        images = [read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 28, 28, 1) for part in ("t10k", "train")]
        labels = [read(f"{part}-labels-idx1-ubyte.gz", 8).long() for part in ("t10k", "train")]
    except (OSError, EOFError, zlib.error, ValueError, RuntimeError) as error:
        hint = "Debian's package dataset-fashion-mnist has it"
        raise SetupError(f"--data: cannot read Fashion-MNIST in {root} ({summary(error)}); {hint}") from error
    if list(map(len, images)) != list(map(len, labels)):
        raise SetupError(f"--data: the counts of images and labels in {root} differ")
    return Dataset(torch.cat(images).expand(-1, -1, -1, 3), torch.cat(labels), 10, len(labels[0]))


def folder(root: Path, size: int, limit: int, warn: Callable[[str], None]) -> Dataset:
    """At most `limit` images, drawn at random. `warn` hears of each file and class that is left out as unreadable."""
    require("PIL", "pillow")
    classes = _classes(root)
    files = [(path, name) for name, paths in classes.items() for path in paths]
    random.Random(0).shuffle(files)
    files = files[:limit]
    images = torch.empty((len(files), size, size, 3), dtype=torch.uint8)
    names: list[str] = []
    with ThreadPoolExecutor() as pool:
        for (path, name), found in zip(files, pool.map(lambda file: _read(file[0], size), files), strict=True):
            if isinstance(found, str):
                warn(f"skipping {path}, which cannot be read: {found}")
            else:
                images[len(names)] = found
                names.append(name)
    labels = {name: label for label, name in enumerate(sorted(set(names)))}
    tried = {name for _, name in files}
    for name in classes:
        if name not in labels and (name in tried or not classes[name]):
            warn(f"leaving out the class {root / name}, in which no image could be read")
    if len(labels) < 2 or len(names) < 3:
        raise SetupError(
            f"--data: expected at least 3 images in at least 2 sub-folders of {root}, one for each class; "
            f"found {len(names)} in {len(labels)}"
        )
    return Dataset(images[: len(names)], torch.tensor([labels[name] for name in names]), len(labels))


def _classes(root: Path) -> dict[str, list[Path]]:
    """The image files of each sub-folder that holds any file."""
    from PIL import Image

    if not root.is_dir():
        raise SetupError(f"--data: {root} is not a folder")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    try:
        folders = (path for path in sorted(root.iterdir()) if path.is_dir() and not path.name.startswith(_NOT_DATA))
        files = {path.name: sorted(_files(path, {root.resolve()})) for path in folders}
    except OSError as error:
        raise SetupError(f"--data: cannot list {root}: {summary(error)}") from error
    found = {
        name: [path for path in paths if path.suffix.lower() in suffixes] for name, paths in files.items() if paths
    }
    splits = [name for name, paths in found.items() if paths and name.lower() in _SPLITS]
    # One class may well be called "train", but it does not hold the classes as a split does.
    if len(splits) > 1 or (splits and len({path.parent for path in found[splits[0]]} - {root / splits[0]}) > 1):
        chosen = next((name for name in splits if name.lower().startswith("train")), splits[0])
        raise SetupError(
            f"--data: {root} holds splits ({', '.join(splits)}), not classes. "
            f"Name the folder that has a sub-folder for each class, such as {root / chosen}"
        )
    return found


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """At any depth, through symbolic links. No folder is entered twice, so a link back to a parent does no harm."""
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith(_NOT_DATA):
                yield from _files(Path(entry), seen) if entry.is_dir() else [Path(entry)]


def _read(path: Path, size: int) -> Tensor | str:
    """The image's central square in RGB, on white where it is transparent; or why it cannot be read."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            opened.draft(None, (size, size))
            image = ImageOps.fit(_in_eight_bits(ImageOps.exif_transpose(opened)).convert("RGBA"), (size, size))
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        return summary(error)
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(size, size, 3)


def _in_eight_bits(image: Any) -> Any:
    """Grey in integers or floats, which a conversion would clip, does not say how much of its type's range it uses."""
    if not image.mode.startswith(("I", "F")):
        return image
    image = image.convert("F")
    values = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.float32)
    if not values.isfinite().all():
        raise ValueError("it holds values that are not finite")
    black = min(float(values.min()), 0.0)
    span = float(values.max()) - black
    white = next((usual for usual in _WHITES if usual / 16 <= span <= usual), span or 1.0)
    return image.point(lambda value: (value - black) * (255 / white) + 0.5)
