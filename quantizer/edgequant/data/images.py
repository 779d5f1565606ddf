"""Reads a directory of images as calibration data."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import EdgequantError
from ..utils.files import PathLike, translate_read_errors
from .file_samples import FileSamples

_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}
# Pillow registers these formats, but cannot decode them by itself.
_UNDECODABLE_FORMATS = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"})


def images(
    folder: PathLike,
    size: int | tuple[int, int],
    mean: Sequence[float],
    std: Sequence[float],
    crop: float = 1.0,
) -> Iterator[Tensor]:
    """Yield each image in a directory tree as a `[1, channels, height, width]` tensor.

    The preprocessing equals torchvision's bicubic `Resize(size / crop)`, `CenterCrop(size)`,
    `ToTensor()` and `Normalize(mean, std)`, after rotation by the image's EXIF tag.

    Args:
        folder: The directory. Images are read in path order; hidden entries are skipped.
        size: The height and width, or one number for both.
        mean: Three means for RGB, or one for greyscale, on a scale of 0 to 1.
        std: One standard deviation for each mean.
        crop: The fraction of the resized image's side that the center crop keeps.
    """
    if len(mean) not in _MODE_BY_CHANNEL_COUNT or len(std) != len(mean) or not all(std):
        raise EdgequantError(
            f"mean={list(mean)} and std={list(std)} need 3 numbers each, or 1 for greyscale, "
            "and no std of 0."
        )
    if not 0 < crop <= 1:
        raise EdgequantError(f"crop must be above 0 and at most 1, not {crop}.")
    height, width = (size, size) if isinstance(size, int) else size
    if min(height, width) < 1:
        raise EdgequantError(f"size must be positive, not {size}.")
    mode = _MODE_BY_CHANNEL_COUNT[len(mean)]
    channel_mean = torch.tensor(mean).view(1, -1, 1, 1)
    channel_std = torch.tensor(std).view(1, -1, 1, 1)

    def preprocess_image(image: Image.Image) -> Tensor:
        image = _resize_and_crop(image, height, width, crop)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return (pixels[None].contiguous() / 255 - channel_mean) / channel_std

    return read_image_directory(Path(folder), preprocess_image, mode)


def read_image_directory(
    directory: Path, preprocess: Callable[[Image.Image], Tensor], mode: str
) -> FileSamples[Tensor]:
    """Return `preprocess(image)` for each image under `directory`, in the Pillow `mode`."""
    paths = _find_image_files(directory)
    relative_paths = [path.relative_to(directory) for path in paths]
    has_classes = all(len(path.parts) > 1 for path in relative_paths)
    return FileSamples(
        (preprocess(_read_image(path, mode)) for path in paths),
        names=[path.as_posix() for path in relative_paths],
        paths=paths,
        class_directories=[path.parts[0] for path in relative_paths] if has_classes else None,
    )


def _find_image_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the images under `directory`, of which there must be one."""
    formats = Image.registered_extensions()
    suffixes = {suffix for suffix, name in formats.items() if name not in _UNDECODABLE_FORMATS}
    if not directory.is_dir():
        raise EdgequantError(f"'{directory}' is not a directory of images.")
    with translate_read_errors(directory, "a directory of images"):
        files = list(_walk_visible_files(directory, visited=set()))
    paths = [path for path in files if path.suffix.lower() in suffixes]
    if not paths:
        raise EdgequantError(f"There are no images that Pillow reads in '{directory}'.")
    return paths


def _walk_visible_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield files in path order. Links are followed, and each directory is visited once."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk_visible_files(path, visited)
        else:
            yield path


def _read_image(path: Path, mode: str) -> Image.Image:
    """Return the image at `path` in the Pillow `mode`, rotated by its EXIF tag."""
    with translate_read_errors(path, "an image"), Image.open(path) as image:
        if image.mode.startswith(("I", "F")):
            raise EdgequantError(f"images must have 8 bits per channel, not mode {image.mode}.")
        return ImageOps.exif_transpose(image).convert(mode)


def _resize_and_crop(image: Image.Image, height: int, width: int, crop: float) -> Image.Image:
    # The epsilon keeps a quotient such as 224 / (224 / 232) from rounding down to 231.
    min_height = math.floor(height / crop + 1e-6)
    min_width = math.floor(width / crop + 1e-6)
    resized_height = max(min_height, min_width * image.height // image.width)
    resized_width = max(min_width, min_height * image.width // image.height)
    resized = image.resize((resized_width, resized_height), Image.Resampling.BICUBIC)
    top = round((resized_height - height) / 2)
    left = round((resized_width - width) / 2)
    return resized.crop((left, top, left + width, top + height))
