"""Image classifiers and backbones from `transformers`."""

import math

from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, PreTrainedConfig

from ...data.images import read_image_directory
from ...data.stream import export_model
from ...export.input_format import ImageFormat
from ..loaded_model import LoadedModel, LoadOptions
from .common import get_model_class, get_tensor_outputs, load_float_model


class ImageModel(nn.Module):
    """Takes `pixel_values`, and returns the tensors of the model's output by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return get_tensor_outputs(self.model(pixel_values=pixel_values))


def is_image_model(config: PreTrainedConfig) -> bool:
    """Return whether the model takes an image and generates no text."""
    model_class = get_model_class(config)
    if model_class is None:
        return False
    return model_class.main_input_name == "pixel_values" and not model_class.can_generate()


def load_image_model(name: str, config: PreTrainedConfig, options: LoadOptions) -> LoadedModel:
    """Return the model, exported for one image, with its image processor."""
    options.check_unused("an image model")
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def preprocess_image(image: Image.Image) -> Tensor:
        pixel_values: Tensor = processor(image, return_tensors="pt")["pixel_values"]
        return pixel_values.contiguous()

    model_class = get_model_class(config)
    assert model_class is not None
    model = ImageModel(load_float_model(model_class, name)).eval()
    example = preprocess_image(Image.new(mode, (224, 224)))
    return LoadedModel(
        export_model(model, ((example,), {}), None),
        lambda path: read_image_directory(path, preprocess_image, mode),
        {label: int(index) for index, label in (config.id2label or {}).items()},
        _get_image_format(processor),
    )


def _get_image_format(processor: object) -> ImageFormat | None:
    """Return the processor's normalization, if it is `(pixel / 255 - mean) / std` per channel."""
    mean, std = getattr(processor, "image_mean", None), getattr(processor, "image_std", None)
    is_standard = (
        getattr(processor, "do_normalize", False)
        and getattr(processor, "do_rescale", False)
        and math.isclose(getattr(processor, "rescale_factor", 0), 1 / 255)
        and not getattr(processor, "include_top", False)  # EfficientNet normalizes twice.
    )
    is_per_channel = isinstance(mean, list | tuple) and isinstance(std, list | tuple)
    return ImageFormat(mean, std) if is_standard and is_per_channel and mean and std else None
