import itertools

import pytest
import torch

from convweld.bench import datasets, training
from convweld.bench.errors import SetupError

Image = pytest.importorskip("PIL.Image")


def save(path, mode, colour, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (20, 12), colour).save(path, **options)


def test_a_folder_may_be_untidy(tmp_path):
    save(tmp_path / "a/grey.png", "L", 70)
    save(tmp_path / "a/deep/GREY16.PNG", "I;16", 100 * 257)
    save(tmp_path / "a/photo.JPG", "RGB", (128, 128, 128))
    save(tmp_path / "b/opaque.png", "RGBA", (10, 20, 30, 255))
    save(tmp_path / "b/clear.png", "RGBA", (10, 20, 30, 0))
    save(tmp_path / "b/palette.gif", "P", (200, 0, 0))
    save(tmp_path / ".thumbnails/small.png", "L", 1)
    save(tmp_path / "loose.png", "L", 2)
    (tmp_path / "a/folder.png").mkdir()
    (tmp_path / "empty").mkdir()
    for stray in "labels.csv", "a/notes.txt", "a/._grey.png", "b/broken.jpg":
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/opaque.png").read_bytes()[:50])
    warnings = []
    data = datasets.folder(tmp_path, 8, 100, warnings.append)
    assert data.classes == 2 and data.images.shape == (6, 8, 8, 3)
    assert {tuple(image[4, 4].tolist()): int(label) for image, label in zip(data.images, data.labels, strict=True)} == {
        (70, 70, 70): 0,
        (100, 100, 100): 0,
        (128, 128, 128): 0,
        (10, 20, 30): 1,
        (255, 255, 255): 1,
        (200, 0, 0): 1,
    }
    for warning, name in zip(sorted(warnings), ["broken.jpg", "cut.png"], strict=True):
        assert str(tmp_path / "b" / name) in warning


def colours(data):
    return sorted((int(label), int(image[2, 2, 0])) for image, label in zip(data.images, data.labels, strict=True))


@pytest.mark.parametrize("splits", [["train", "val", "test"], ["Train"]])
def test_splits_are_never_taken_for_classes(tmp_path, splits):
    for split, name in itertools.product([*splits, "extra"], ["cat", "dog"]):
        save(tmp_path / split / name / "one.png", "L", 9)
    with pytest.raises(SetupError, match=f"holds splits .*{splits[-1]}.* such as .*{splits[0]}$"):
        datasets.folder(tmp_path, 4, 10, pytest.fail)


def test_a_class_may_be_called_train(tmp_path):
    for name, shade in itertools.product(["bus", "train"], [1, 2]):
        save(tmp_path / name / f"{shade}.png", "L", shade)
    assert datasets.folder(tmp_path, 4, 10, pytest.fail).classes == 2


def test_links_suffixes_and_a_storage_servers_thumbnails(tmp_path):
    root = tmp_path / "data"
    save(root / "a/one.jfif", "L", 10, format="JPEG")
    save(root / "b/two.jpe", "L", 20, format="JPEG")
    save(tmp_path / "elsewhere/three.png", "L", 30)
    save(root / "a/@eaDir/one.jfif/SYNOPHOTO_THUMB_M.jpg", "L", 40)
    save(root / "@eaDir/a/SYNOPHOTO_THUMB_M.jpg", "L", 50)
    (root / "b/linked").symlink_to(tmp_path / "elsewhere")
    (root / "b/up").symlink_to(root)
    (root / "b/itself").symlink_to(root / "b")
    assert colours(datasets.folder(root, 4, 10, pytest.fail)) == [(0, 10), (1, 20), (1, 30)]


@pytest.mark.parametrize("file", ["broken.png", "photo.unknown"])
def test_a_class_with_no_readable_file_is_named_and_left_out(tmp_path, file):
    for name, shade in itertools.product("ac", [1, 2]):
        save(tmp_path / name / f"{shade}.png", "L", shade)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / file).write_text("not an image")
    warnings = []
    data = datasets.folder(tmp_path, 4, 10, warnings.append)
    assert data.classes == 2 and colours(data) == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert f"the class {tmp_path / 'b'}," in warnings[-1]


def test_deep_grey_is_scaled_by_the_range_that_it_uses(tmp_path):
    save(tmp_path / "a/twelve_bits.png", "I;16", 2048)
    save(tmp_path / "a/unit.tif", "F", 0.25)
    save(tmp_path / "b/bytes.tif", "F", 200.0)
    save(tmp_path / "b/faint.tif", "F", 1e-4)
    save(tmp_path / "b/holes.tif", "F", float("nan"))
    warnings = []
    assert colours(datasets.folder(tmp_path, 4, 10, warnings.append)) == [(0, 64), (0, 128), (1, 200), (1, 255)]
    assert len(warnings) == 1 and "holes.tif" in warnings[0] and "not finite" in warnings[0]


def test_a_large_folder_is_sampled_across_its_classes(tmp_path):
    for index in range(40):
        save(tmp_path / f"{index // 20}/{index}.png", "L", index)
    data = datasets.folder(tmp_path, 4, 10, pytest.fail)
    assert len(data.labels) == 10 and set(data.labels.tolist()) == {0, 1}


def test_one_class_is_not_enough(tmp_path):
    for index in range(4):
        save(tmp_path / f"only/{index}.png", "L", index)
    with pytest.raises(SetupError, match="found 4 in 1"):
        datasets.folder(tmp_path, 4, 10, pytest.fail)


def test_held_out_images_are_never_trained_on():
    images = torch.arange(53, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 2, 2, 3)
    batches = training.Batches(datasets.Dataset(images, torch.arange(53), 53), 8, 20, torch.device("cpu"))
    assert batches.training.shape == (20, 8) and set(batches.training.flatten().tolist()) == set(range(10, 53))
    assert batches.testing.shape == (2, 8) and batches.testing.flatten()[:10].tolist() == list(range(10))
    found, labels = batches.load(batches.training[3])
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(found[:, 0, 0, 0], labels / 127.5 - 1)
