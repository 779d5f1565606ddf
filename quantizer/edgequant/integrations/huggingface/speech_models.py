"""Whisper, as a program with the methods `encoder` and `decoder`."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    AutoFeatureExtractor,
    AutoTokenizer,
    PreTrainedConfig,
    WhisperForConditionalGeneration,
)

from ...config.recipe import Recipe, Rule
from ...data.stream import export_model
from ..loaded_model import LoadedModel, LoadOptions
from .common import load_float_model
from .decoders import (
    compute_causal_attention,
    compute_positions,
    create_prompt,
    export_decoder,
    get_context_length,
    register_attention,
    serialize_tokenizer,
)

MAX_CLIP_COUNT = 16
# The embedding is half of the smaller models, and its rounding hardly affects the text.
_RECIPE = Recipe("int8-dynamic", Rule("int4", op="embedding"))


class SpeechEncoder(nn.Module):
    """Returns the memory of a clip: the keys and the values of each cross-attention layer."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        hidden = self.model.model.encoder(features).last_hidden_state[0]
        memory = []
        for layer in self.model.model.decoder.layers:
            attention = layer.encoder_attn
            shape = (len(hidden), attention.num_heads, attention.head_dim)
            memory.append(attention.k_proj(hidden).view(shape).permute(1, 2, 0).contiguous())
            memory.append(attention.v_proj(hidden).view(shape).permute(1, 0, 2).contiguous())
        return tuple(memory)


class MemoryAttention(nn.Module):
    """The cross-attention of layer `index`, on keys and values that the encoder has computed."""

    def __init__(self, attention: nn.Module, index: int) -> None:
        super().__init__()
        self.q_proj = attention.get_submodule("q_proj")
        self.out_proj = attention.get_submodule("out_proj")
        self.index = index

    def forward(
        self, hidden_states: Tensor, key_value_states: tuple[Tensor, ...], **kwargs: object
    ) -> tuple[Tensor, None]:
        keys, values = key_value_states[2 * self.index : 2 * self.index + 2]
        head_count, head_size, _ = keys.shape
        query = (self.q_proj(hidden_states) * head_size**-0.5).view(-1, head_count, head_size)
        result = torch.bmm(torch.bmm(query.transpose(0, 1), keys).softmax(-1), values)
        return self.out_proj(result.transpose(0, 1).reshape(1, -1, head_count * head_size)), None


class SpeechDecoder(nn.Module):
    """Returns the logits of each position, given the encoder's memory. `model` is not changed."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.model = copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})
        self.model.set_attn_implementation(register_attention(compute_causal_attention))
        for index, layer in enumerate(self.model.model.decoder.layers):
            layer.encoder_attn = MemoryAttention(layer.encoder_attn, index)

    def forward(self, tokens: Tensor, input_pos: Tensor, memory: tuple[Tensor, ...]) -> Tensor:
        positions = compute_positions(tokens, input_pos)
        hidden = self.model.model.decoder(
            tokens, encoder_hidden_states=memory, position_ids=positions, use_cache=False
        ).last_hidden_state
        logits: Tensor = self.model.proj_out(hidden)
        return logits.reshape(-1, logits.shape[-1])


def is_speech_model(config: PreTrainedConfig) -> bool:
    """Return whether the model is a Whisper."""
    return config.model_type == "whisper"


def load_speech_model(name: str, config: PreTrainedConfig, options: LoadOptions) -> LoadedModel:
    """Return the encoder and the decoder, which are calibrated by transcribing audio files."""
    from ...data.audio import find_audio_files, read_audio

    options.check_unused("a speech model", "max_context_length")
    length = get_context_length(name, config.max_target_positions, options.max_context_length)
    extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    model = load_float_model(WhisperForConditionalGeneration, name)
    assert isinstance(model, WhisperForConditionalGeneration)
    encoder = SpeechEncoder(model).eval()

    @torch.no_grad()
    @_hide_warnings()
    def transcribe_directory(directory: Path) -> dict[str, list[object]]:
        paths, rate = find_audio_files(directory), extractor.sampling_rate
        data: dict[str, list[object]] = {"encoder": [], "decoder": []}
        for path in paths[:: math.ceil(len(paths) / MAX_CLIP_COUNT)]:
            audio = read_audio(path, rate, extractor.chunk_length)
            features = extractor(audio, sampling_rate=rate, return_tensors="pt").input_features
            output = model.generate(features, return_dict_in_generate=True, max_length=length)
            tokens = output["sequences"][0, :length].tolist()
            data["encoder"].append(features)
            data["decoder"].append((*create_prompt(tokens), encoder(features)))
        return data

    features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    heads, frames = config.decoder_attention_heads, config.max_source_positions
    shapes = ((heads, config.d_model // heads, frames), (heads, frames, config.d_model // heads))
    memory = tuple(torch.zeros(shape) for shape in shapes * config.decoder_layers)
    methods = {
        "encoder": export_model(encoder, ((features,), {}), None),
        "decoder": export_decoder(SpeechDecoder(model).eval(), length, memory),
    }
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return LoadedModel(
        methods["encoder"],
        transcribe_directory,
        constant_methods={
            "get_bos_id": config.decoder_start_token_id,
            "get_eos_ids": [config.eos_token_id],
            "get_max_context_len": length,
        },
        companion_files=serialize_tokenizer(tokenizer),
        methods=methods,
        default_recipe=_RECIPE,
    )


@contextmanager
def _hide_warnings() -> Iterator[None]:
    """`generate` warns about arguments of its own, which the user cannot change."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
