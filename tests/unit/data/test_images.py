import numpy as np
import pytest
import torch
from PIL import Image

import edgequant
from edgequant import EdgequantError


def test_images_are_upright_cropped_and_normalized(tmp_path):
    pixels = np.zeros((8, 24, 3), np.uint8)
    pixels[:4, :, 0] = 255
    pixels[:, :4] = 77
    Image.fromarray(pixels).save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(pixels).rotate(180).convert("RGBA").save(tmp_path / "b.PNG", exif=exif)
    first, second = edgequant.images(tmp_path, 8, mean=[0.5] * 3, std=[0.25] * 3)
    assert torch.equal(first, second)
    assert first[0, :, 0, 0].tolist() == [2, -2, -2]
    assert first[0, :, 7, 7].tolist() == [-2, -2, -2]


@pytest.mark.parametrize("shape", [(37, 50), (61, 40), (19, 22), (19, 24), (9, 9)])
@pytest.mark.parametrize("resize", [16, 19])
def test_the_preprocessing_equals_torchvisions(shape, resize, tmp_path):
    from torchvision import transforms

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    image.save(tmp_path / "a.png")
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    steps = [
        transforms.Resize(resize, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(16),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ]
    (actual,) = edgequant.images(tmp_path, 16, mean, std, crop=16 / resize)
    torch.testing.assert_close(actual[0], transforms.Compose(steps)(image))


def test_links_are_followed_once_and_hidden_entries_are_skipped(tmp_path):
    names = ["root/a.tif", "root/b.gif", "root/c.ppm", "root/d.jfif", "other/e.tga"]
    for name in [*names, "root/.cache/f.png", "root/._g.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "root/labels.h5").touch()
    (tmp_path / "root/link").symlink_to("../other")
    (tmp_path / "other/cycle").symlink_to("../root")
    samples = edgequant.images(tmp_path / "root", 4, [0.0], [1.0])
    assert samples.names == ["a.tif", "b.gif", "c.ppm", "d.jfif", "link/e.tga"]
    assert len(list(samples)) == 5


def test_errors_name_the_file_or_directory(tmp_path):
    with pytest.raises(EdgequantError, match="no images"):
        edgequant.images(tmp_path, 8, mean=[0.5], std=[0.25])
    (tmp_path / "c.jpg").write_bytes(b"broken")
    with pytest.raises(EdgequantError, match=r"c\.jpg"):
        list(edgequant.images(tmp_path, 8, mean=[0.5], std=[0.25]))
