"""Images to train on: scikit-learn's digits, Fashion-MNIST, or a folder with a sub-folder for each class."""

import gzip
import random
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.bench.errors import SetupError, require, summary

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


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
    """At most `limit` images, drawn at random. Each file that cannot be read is named to `warn`, and left out."""
    require("PIL", "pillow")
    if not root.is_dir():
        raise SetupError(f"--data: {root} is not a folder")
    try:
        classes = list(filter(None, map(_image_files, sorted(root.iterdir()))))
    except OSError as error:
        raise SetupError(f"--data: cannot list {root}: {summary(error)}") from error
    files = [(path, label) for label, paths in enumerate(classes) for path in paths]
    random.Random(0).shuffle(files)
    files = files[:limit]
    images = torch.empty((len(files), size, size, 3), dtype=torch.uint8)
    labels: list[int] = []
    with ThreadPoolExecutor() as pool:
        for (path, label), found in zip(files, pool.map(lambda file: _read(file[0], size), files), strict=True):
            if isinstance(found, str):
                warn(f"skipping {path}, which cannot be read: {found}")
            else:
                images[len(labels)] = found
                labels.append(label)
    if len(set(labels)) < 2 or len(labels) < 3:
        raise SetupError(
            f"--data: expected at least 3 images in at least 2 sub-folders of {root}, one for each class; "
            f"found {len(labels)} in {len(set(labels))}"
        )
    return Dataset(images[: len(labels)], torch.tensor(labels), len(classes))


def _image_files(folder: Path) -> list[Path]:
    """Hidden files and folders are left out: editors and archivers keep files with an image's suffix in them."""
    return sorted(
        path
        for path in (folder.rglob("*") if folder.is_dir() else ())
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder.parent).parts)
    )


def _read(path: Path, size: int) -> Tensor | str:
    """The image's central square in RGB, on white where it is transparent; or why it cannot be read."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            opened.draft(None, (size, size))
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip
                image = image.convert("I").point(lambda value: value * (1 / 257))
            image = ImageOps.fit(image.convert("RGBA"), (size, size))
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        return summary(error)
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(size, size, 3)
