"""What the loaders of `transformers` models share."""

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel


def get_model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """Return the class that the checkpoint was saved from, if `transformers` has it."""
    return getattr(transformers, (config.architectures or [""])[0], None)


def load_float_model(model_class: type[PreTrainedModel | AutoModel], name: str) -> nn.Module:
    """Return the pretrained model `name` in float32 and in eval mode."""
    model: nn.Module = model_class.from_pretrained(name, dtype=torch.float32)
    return model.eval()


def get_tensor_outputs(output: dict[str, object]) -> dict[str, Tensor]:
    """Return the tensors of a `ModelOutput` as a plain dict, which needs no import to load."""
    return {name: value for name, value in output.items() if isinstance(value, Tensor)}
