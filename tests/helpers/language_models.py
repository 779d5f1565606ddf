"""Tiny random language and speech models in the layouts of the model hub."""

import random
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY_SIZE = 288
_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
_TOKEN_IDS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
CONFIG_ARGUMENTS = {
    "llama": _SIZES | {"tie_word_embeddings": True, "num_hidden_layers": 1},
    "qwen3": _SIZES | {"num_hidden_layers": 1},
    "gemma2": _SIZES
    | {
        "sliding_window": 8,
        "attn_logit_softcapping": 0.3,
        "num_hidden_layers": 1,
        "query_pre_attn_scalar": 16,
    },
    "gemma3_text": _SIZES
    | {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 16,
    },
    "gpt2": {"vocab_size": VOCABULARY_SIZE, "n_embd": 64, "n_layer": 1, "n_head": 4},
}


def create_tokenizer():
    """Return a tokenizer for printable ASCII. Every token is valid UTF-8, as the runner needs."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [f"<unused{index}>" for index in range(VOCABULARY_SIZE)]
    tokens[256:258] = ["<s>", "</s>"]
    for index, character in enumerate(alphabet):
        if character.isascii() or character == "Ġ":  # the latter is a space
            tokens[index] = character
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


def save_language_model(directory, model_type="llama", dtype=torch.float32, **changes):
    """Save a model and its tokenizer, and return the model in float32."""
    torch.manual_seed(0)
    arguments = CONFIG_ARGUMENTS.get(model_type, {}) | _TOKEN_IDS | changes
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.08, **arguments)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.to(dtype).save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return model.float().eval()


def write_text(path, word_count=80):
    generator = random.Random(0)
    words = ("".join(generator.choices("etaoinshrdlu", k=4)) for _ in range(word_count))
    path.write_text(" ".join(words))
    return path


def save_whisper(directory):
    """Save a Whisper for clips of one second, with its preprocessing, and return it."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY_SIZE,
        d_model=64,
        max_source_positions=50,
        max_target_positions=24,
        decoder_start_token_id=256,
        begin_suppress_tokens=None,
        init_std=0.08,
        **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()},
        **_TOKEN_IDS,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(directory)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return model


def write_clips(directory, count=6):
    """Write stereo noise at another rate than Whisper's."""
    directory.mkdir()
    for seed in range(count):
        samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (4000 + 1000 * seed, 2))
        soundfile.write(directory / f"{seed}.wav", samples, 8000)
    return directory


def run_example(name, *arguments):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    with mock.patch("sys.argv", [str(path), *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")
