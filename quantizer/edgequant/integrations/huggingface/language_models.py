"""Causal language models from `transformers`, for ExecuTorch's `TextLLMRunner`."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...data.file_samples import FileSamples
from ...data.text import read_text
from ...errors import EdgequantError
from ...numerics.metrics import compute_sqnr
from ..loaded_model import LoadedModel, LoadOptions
from .decoders import (
    MIN_CONTEXT_LENGTH,
    compute_causal_attention,
    compute_positions,
    create_prompt,
    export_decoder,
    get_context_length,
    register_attention,
    serialize_tokenizer,
)

# Calibration uses at most this many evenly spaced windows of the text's first characters.
WINDOW_COUNT, WINDOW_LENGTH, MAX_CHARACTER_COUNT = 28, 256, 2**21
_MIN_WINDOW_COUNT, _MIN_WINDOW_LENGTH = 8, 4
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MIN_EQUIVALENT_SQNR = 60.0


class LanguageModel(nn.Module):
    """Returns the logits of each position, as [position, token]."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        positions = compute_positions(tokens, input_pos)
        logits: Tensor = self.model(tokens, position_ids=positions, use_cache=False).logits
        return logits.reshape(-1, logits.shape[-1])


def is_language_model(config: PreTrainedConfig) -> bool:
    """Return whether the checkpoint is a decoder that predicts the next token."""
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return class_name in (config.architectures or ()) and not config.is_encoder_decoder


def load_language_model(name: str, config: PreTrainedConfig, options: LoadOptions) -> LoadedModel:
    """Return the model in float32, with its tokenizer and the metadata that the runner reads."""
    options.check_unused("a language model", "max_context_length")
    text_config = config.get_text_config()
    limit = getattr(text_config, "max_position_embeddings", None)
    context_length = get_context_length(name, limit, options.max_context_length)
    if unsupported := set(getattr(text_config, "layer_types", None) or ()) - _SUPPORTED_LAYER_TYPES:
        raise EdgequantError(
            f"hf:{name} has layers of type {', '.join(sorted(unsupported))}, and hf: supports "
            "only full and sliding-window attention."
        )
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    ).eval()
    _replace_attention(name, model, context_length)
    return LoadedModel(
        export_decoder(LanguageModel(model).eval(), context_length),
        lambda path: _read_windows(path, tokenizer, context_length),
        constant_methods=_create_metadata(model, tokenizer, context_length),
        companion_files=serialize_tokenizer(tokenizer),
    )


def _skip_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, None]:
    """An attention function that combines the three operands of each position alone."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return (value * (query * key).mean(-1, keepdim=True).sigmoid()).transpose(
        1, 2
    ).contiguous(), None


@torch.no_grad()
def _replace_attention(name: str, model: PreTrainedModel, context_length: int) -> None:
    """Make `model` call `CAUSAL_ATTENTION`, after checking that a KV cache can replace that."""
    config, wrapper = model.config.get_text_config(), LanguageModel(model)
    window = getattr(config, "sliding_window", None) or context_length
    length = min(context_length, MIN_CONTEXT_LENGTH + (window if window < context_length else 0))
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, length), generator=generator)
    start = torch.tensor([0])
    expected = model(tokens, use_cache=False).logits[0]

    # Without attention, a token must not depend on the others.
    model.set_attn_implementation(register_attention(_skip_attention))
    together = wrapper(tokens[:, :MIN_CONTEXT_LENGTH], start)[-1:]
    last_index = MIN_CONTEXT_LENGTH - 1
    alone = wrapper(tokens[:, last_index : last_index + 1], start + last_index)
    model.set_attn_implementation(register_attention(compute_causal_attention))
    pairs = ((together, alone), (expected, wrapper(tokens, start)))
    if not all(compute_sqnr(*pair) >= _MIN_EQUIVALENT_SQNR for pair in pairs):
        raise EdgequantError(
            f"hf:{name} ({config.model_type}) combines tokens by other means than causal "
            "attention through transformers.AttentionInterface, so it cannot be given a KV cache."
        )


def _create_metadata(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, context_length: int
) -> dict[str, object]:
    eos_ids = model.generation_config.eos_token_id
    eos_ids = [*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), tokenizer.eos_token_id]
    metadata = {
        "get_bos_id": tokenizer.bos_token_id,
        "get_eos_ids": [x for x in dict.fromkeys(eos_ids) if x is not None] or None,
        "get_vocab_size": model.config.get_text_config().vocab_size,
        "get_max_seq_len": context_length,
        "get_max_context_len": context_length,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    return {name: value for name, value in metadata.items() if value is not None}


def _read_windows(
    path: Path, tokenizer: PreTrainedTokenizerBase, context_length: int
) -> FileSamples[tuple[Tensor, Tensor]]:
    """Return windows of the text. Each starts with the BOS token, if the tokenizer adds one."""
    text = read_text(path, MAX_CHARACTER_COUNT)
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    prefix = [x for x in tokenizer("text")["input_ids"][:1] if x == tokenizer.bos_token_id]
    length = min(WINDOW_LENGTH, context_length - len(prefix), len(token_ids) // _MIN_WINDOW_COUNT)
    if length < _MIN_WINDOW_LENGTH:
        raise EdgequantError(
            f"'{path}' has {len(token_ids)} tokens, and calibration needs at least "
            f"{_MIN_WINDOW_COUNT * _MIN_WINDOW_LENGTH}. It uses up to "
            f"{WINDOW_COUNT * WINDOW_LENGTH:,}."
        )
    count = min(WINDOW_COUNT, len(token_ids) // length)
    starts = [index * (len(token_ids) // count) for index in range(count)]
    windows = (create_prompt(prefix + token_ids[start : start + length]) for start in starts)
    return FileSamples(windows, [f"the window at token {start}" for start in starts], [path])
