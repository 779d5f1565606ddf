"""Tiny random models in the layouts of the model hubs, so that tests download nothing."""

import json
import string

import numpy as np
import torch
from PIL import Image

_BERT_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 64,
}


def save_tokenizer(directory):
    """Save a tokenizer with one token for each letter, and return its vocabulary size."""
    from transformers import BertTokenizer

    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    tokenizer.save_pretrained(directory)
    return len(tokens)


def save_bert(directory, class_name="BertModel"):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=save_tokenizer(directory), **_BERT_SIZES)
    model = getattr(transformers, class_name)(config).eval()
    model.save_pretrained(directory)
    return model


def save_gpt2(directory):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=save_tokenizer(directory), n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(directory)


def save_timm_model(directory):
    """Save a model for 32x32 images, and return it and its name for timm."""
    import timm
    from safetensors.torch import save_file

    arguments = {"depth": 1, "img_size": 32, "embed_dim": 16, "num_heads": 2}
    model = timm.create_model("test_vit", num_classes=3, **arguments).eval()
    preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bilinear"}
    config = {
        "architecture": "test_vit",
        "num_classes": 3,
        "model_args": arguments,
        "label_names": ["cat", "dog", "bird"],
        "pretrained_cfg": preprocessing | {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3},
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    return model, f"local-dir:{directory}"


def save_images(directory, count):
    directory.mkdir(parents=True)
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
        Image.fromarray(pixels).resize((50, 40)).save(directory / f"{seed}.png")
    return directory
