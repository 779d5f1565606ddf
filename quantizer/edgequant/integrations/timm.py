"""`timm:NAME`: pretrained image models from timm."""

import timm
import timm.data
import torch

from ..data.images import read_image_directory
from ..data.stream import export_model
from ..export.input_format import ImageFormat
from .loaded_model import LoadedModel, LoadOptions


def load_timm_model(name: str, options: LoadOptions) -> LoadedModel:
    """Return the pretrained model `name`, exported for one image, with its evaluation transform."""
    options.check_unused("a timm model", "image_size")
    model = timm.create_model(name, pretrained=True, exportable=True).eval()
    config = timm.data.resolve_model_data_config(model)
    if options.image_size:
        config["input_size"] = (config["input_size"][0], options.image_size, options.image_size)
    transform = timm.data.create_transform(**config)
    mode = "L" if config["input_size"][0] == 1 else "RGB"
    example = torch.zeros(1, *config["input_size"])
    return LoadedModel(
        export_model(model, ((example,), {}), None),
        lambda path: read_image_directory(path, lambda image: transform(image)[None], mode),
        {label: index for index, label in enumerate(_get_class_names(model))},
        ImageFormat(config["mean"], config["std"]),
    )


def _get_class_names(model: torch.nn.Module) -> list[str]:
    """Return the model's own labels, or the WordNet ids by which ImageNet names its directories."""
    if names := getattr(model, "pretrained_cfg", {}).get("label_names"):
        return list(names)
    subset = timm.data.infer_imagenet_subset(model)
    return list(timm.data.ImageNetInfo(subset).label_names()) if subset else []
