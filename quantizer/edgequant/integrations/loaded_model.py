"""What a loader takes and returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch.export import ExportedProgram

from ..config.recipe import Recipe
from ..data.files import ARRAY_SUFFIXES
from ..errors import EdgequantError
from ..export.input_format import ImageFormat
from ..utils.files import PathLike


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load_model`. `None` selects the loader's default."""

    sequence_length: int | None = None
    image_size: int | None = None
    max_context_length: int | None = None

    def check_unused(self, kind: str, *supported: str) -> None:
        """Raise if an option is set that is not `supported` for this `kind` of model."""
        for name, value in vars(self).items():
            if value is not None and name not in supported:
                flag = f"--{name.replace('_', '-')}"
                raise EdgequantError(f"{name} ({flag}) does not apply to {kind}.")


@dataclass(frozen=True)
class LoadedModel:
    """An exported float model with its preprocessing.

    Attributes:
        program: The model, for `quantize`.
        read_samples: Preprocesses a text file or a directory of images, if the model has a way.
        class_indices: The index of each class name, if the model has names.
        image_format: The normalization of an image model, for `save(input_format=...)`.
        constant_methods: The metadata that the saved program returns, by method name.
        companion_files: The files to write beside the program, such as the tokenizer's, by name.
        methods: Each method by name, if there are several. `program` is then the first.
        default_recipe: What `quantize` follows without a recipe, in place of a search.
    """

    program: ExportedProgram
    read_samples: Callable[[Path], object] | None = None
    class_indices: Mapping[str, int] = field(default_factory=dict)
    image_format: ImageFormat | None = None
    constant_methods: Mapping[str, object] = field(default_factory=dict)
    companion_files: Mapping[str, bytes] = field(default_factory=dict)
    methods: Mapping[str, ExportedProgram] = field(default_factory=dict)
    default_recipe: Recipe | None = None

    def load_data(self, path: PathLike) -> object:
        """Return the data at `path`, for `quantize` or `evaluate`. Arrays are not preprocessed."""
        if self.read_samples is None or Path(path).suffix.lower() in ARRAY_SUFFIXES:
            return Path(path)
        return self.read_samples(Path(path))
