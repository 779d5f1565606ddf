"""Loads the model and the data that a subcommand's arguments name."""

import importlib
from argparse import Namespace
from pathlib import Path

from ..data.images import images
from ..errors import EdgequantError, get_first_line
from ..export.input_format import ImageFormat, find_image_input
from ..integrations.loaded_model import LoadedModel
from ..program.signature import Signature


def import_modules(names: list[str]) -> None:
    """Import the modules of `--import`."""
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise EdgequantError(f"Cannot import {name!r}: {get_first_line(error)}") from error


def load_data(path: Path, model: LoadedModel, args: Namespace) -> object:
    """Return the data at `path`. Images for a `.pt2` model use `--mean`, `--std` and `--crop`."""
    if path.is_dir() and model.read_samples is None:
        return _load_images(path, Signature(model.program), args)
    normalizes_in_program = getattr(args, "input_format", None) and model.image_format is None
    if args.crop is not None or ((args.mean or args.std) and not normalizes_in_program):
        raise EdgequantError(
            "--mean, --std and --crop are for a directory of images and a .pt2 model. Arrays are "
            "used as they are, and a named model has its own preprocessing."
        )
    return model.load_data(path)


def get_input_format(model: LoadedModel, args: Namespace) -> ImageFormat | None:
    """Return the `--input-format`, with the model's own normalization or `--mean` and `--std`."""
    if not args.input_format:
        return None
    signature = Signature(model.program)
    image_format = model.image_format or _describe_image_input(signature, args)[0]
    find_image_input(signature, image_format)  # Fails now, not after quantization.
    return image_format


def _load_images(directory: Path, signature: Signature, args: Namespace) -> object:
    image_format, size = _describe_image_input(signature, args)
    crop = 1.0 if args.crop is None else args.crop
    return images(directory, size, image_format.mean, image_format.std, crop)


def _describe_image_input(
    signature: Signature, args: Namespace
) -> tuple[ImageFormat, tuple[int, int]]:
    """Return the normalization of `--mean` and `--std`, and the model's image size."""
    match [spec.example for spec in signature.tensor_inputs]:
        case [(_, 1 | 3 as channel_count, height, width)]:
            pass
        case _:
            raise EdgequantError(
                "Images need a model with one input, of shape [batch, 1 or 3, height, width]."
            )
    if not (args.mean and args.std):
        raise EdgequantError(
            "An image input needs --mean and --std, as in the model's training. For most "
            "ImageNet models: --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"
        )
    mean = args.mean * channel_count if len(args.mean) == 1 else args.mean
    std = args.std * channel_count if len(args.std) == 1 else args.std
    return ImageFormat(mean, std), (height, width)
