"""Text encoders from `transformers`: sentence embeddings, and models with a task's head."""

import json
from pathlib import Path

from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import cached_file

from ...data.stream import export_model
from ...data.text import read_text_lines
from ...errors import EdgequantError
from ..loaded_model import LoadedModel, LoadOptions
from .common import get_model_class, get_tensor_outputs, load_float_model

DEFAULT_SEQUENCE_LENGTH = 128
_TASK_SUFFIXES = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_POOLING_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


class TaskModel(nn.Module):
    """Returns the logits of a model with a task's head, by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return get_tensor_outputs(self.model(input_ids, attention_mask=attention_mask, **segments))


class SentenceEncoder(nn.Module):
    """Returns one `embedding` for each text.

    Args:
        model: An encoder without a head.
        pooling: "mean" for the mean over the tokens, or "cls" for the first token.
        normalize: Whether the embedding is scaled to unit length.
    """

    def __init__(self, model: nn.Module, pooling: str, normalize: bool) -> None:
        super().__init__()
        self.model, self.pooling, self.normalize = model, pooling, normalize

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        hidden = self.model(input_ids, attention_mask=attention_mask).last_hidden_state
        if self.pooling == "cls":
            embedding = hidden[:, 0]
        else:
            weights = attention_mask.unsqueeze(-1).float()
            embedding = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        if self.normalize:
            embedding = nn.functional.normalize(embedding, dim=-1)
        return {"embedding": embedding}


def is_text_encoder(config: PreTrainedConfig) -> bool:
    """Return whether the model is a bidirectional encoder, such as BERT."""
    is_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def load_text_encoder(name: str, config: PreTrainedConfig, options: LoadOptions) -> LoadedModel:
    """Return the model, exported for one padded text, with its tokenizer."""
    options.check_unused("a text encoder", "sequence_length")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    max_length = tokenizer.model_max_length
    max_length = min(max_length, getattr(config, "max_position_embeddings", max_length))
    length = options.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, max_length)
    min_length = tokenizer.num_special_tokens_to_add() + 1
    if not min_length <= length <= max_length:
        raise EdgequantError(
            f"sequence_length must be {min_length} to {max_length} for hf:{name}, not {length}."
        )

    model: nn.Module
    model_class = get_model_class(config)
    has_head = model_class is not None and model_class.__name__.endswith(_TASK_SUFFIXES)
    if model_class is not None and has_head:
        model = TaskModel(load_float_model(model_class, name))
    else:
        model = SentenceEncoder(load_float_model(AutoModel, name), *_read_pooling(name))
    has_segments = has_head and getattr(config, "type_vocab_size", 1) > 1

    def tokenize_line(line: str) -> dict[str, object]:
        texts = line.split("\t", 1) if has_head else [line]
        tokens = tokenizer(
            *texts,
            padding="max_length",
            max_length=length,
            truncation=True,
            return_token_type_ids=has_segments,
            return_attention_mask=True,
            return_tensors="pt",
        )
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: tokens[name] for name in names if name in tokens}

    return LoadedModel(
        export_model(model.eval(), ((), tokenize_line("example")), None),
        lambda path: read_text_lines(path, tokenize_line),
    )


def _read_pooling(name: str) -> tuple[str, bool]:
    """Return the pooling of a sentence-transformers model and whether it normalizes.

    Any other encoder gets mean pooling.
    """
    try:
        modules = json.loads(_read_model_file(name, "modules.json"))
    except OSError:
        return "mean", False
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    unsupported = paths.keys() - {"Transformer", "Pooling", "Normalize"}
    modes = ["mean"]
    if "Pooling" in paths:
        settings = json.loads(_read_model_file(name, f"{paths['Pooling']}/config.json"))
        enabled = (
            key for key, value in settings.items() if key.startswith("pooling_mode_") and value
        )
        modes = [_POOLING_MODES.get(key, key) for key in enabled] or [settings.get("pooling_mode")]
    if unsupported or modes not in (["mean"], ["cls"]):
        raise EdgequantError(
            f"hf:{name} uses {', '.join(map(str, sorted(unsupported) or modes))}, and hf: supports "
            "only mean or CLS pooling. Export the model with torch.export.save."
        )
    return modes[0], "Normalize" in paths


def _read_model_file(name: str, file_name: str) -> str:
    path = cached_file(name, file_name)
    if path is None:
        raise FileNotFoundError(file_name)
    return Path(path).read_text("utf-8")
