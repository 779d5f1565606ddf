"""Loads models by name from other libraries, with their own preprocessing."""

import importlib.util

from ..data.files import read_program
from ..errors import EdgequantError, get_first_line
from ..utils.files import PathLike
from ..utils.terminal import suppress_upstream_logs
from .loaded_model import LoadedModel, LoadOptions

_PACKAGE_BY_PREFIX = {"timm": "timm", "hf": "transformers"}


def load_model(
    source: PathLike,
    *,
    sequence_length: int | None = None,
    image_size: int | None = None,
    max_context_length: int | None = None,
) -> LoadedModel:
    """Load and export a model.

    Args:
        source: "timm:NAME", "hf:NAME" with a Hub name or a directory, or a `.pt2` file.
        sequence_length: The input length of a text encoder, in tokens. The default is 128.
        image_size: The input height and width of a timm model. The default is the model's own.
        max_context_length: The most tokens that the KV cache of a language or speech model holds.
            The default is the model's own limit, up to 2048.
    """
    options = LoadOptions(sequence_length, image_size, max_context_length)
    prefix, separator, name = str(source).partition(":")
    if not separator or prefix not in _PACKAGE_BY_PREFIX:
        options.check_unused("a .pt2 model")
        return LoadedModel(read_program(source))
    if importlib.util.find_spec(package := _PACKAGE_BY_PREFIX[prefix]) is None:
        raise EdgequantError(
            f"{source} needs {package}, from the models extra. "
            'In a clone of edgequant, run: pip install ".[models]"'
        )
    try:
        with suppress_upstream_logs():
            if prefix == "timm":
                from .timm import load_timm_model

                return load_timm_model(name, options)
            from .huggingface import load_huggingface_model

            return load_huggingface_model(name, options)
    except EdgequantError:
        raise
    except Exception as error:
        raise EdgequantError(f"Cannot load {source}: {get_first_line(error)}") from error
