"""Causal language models, from their name to ExecuTorch's runner."""

import json

import pytest
import torch

import edgequant
from edgequant.cli import main
from edgequant.export.runtime import get_runtime
from edgequant.numerics.metrics import compute_sqnr
from helpers.language_models import CONFIG_ARGUMENTS, run_example, save_language_model, write_text

CONTEXT_LENGTH = 32


def decode_text(path, tokens, step_lengths):
    """Return the index of each step's last token, and the program's logits for it."""
    method = get_runtime().load_program(path).load_method("forward")
    indices, logits, start = [], [], 0
    for length in step_lengths:
        inputs = (tokens[:, start : start + length].clone(), torch.tensor([start]))
        logits.append(method.execute(inputs)[0].clone())
        start += length
        indices.append(start - 1)
    return indices, torch.cat(logits)


@pytest.mark.parametrize("model_type", CONFIG_ARGUMENTS)
def test_cached_program_matches_transformers(model_type, tmp_path):
    model = save_language_model(tmp_path / "model", model_type, torch.bfloat16)
    loaded = edgequant.load_model(f"hf:{tmp_path / 'model'}", max_context_length=CONTEXT_LENGTH)
    data = loaded.load_data(write_text(tmp_path / "text.txt", 52))
    path = edgequant.quantize(loaded, data, recipe="int8-dynamic").save(tmp_path / "model.pte")[0]

    tokens = torch.randint(256, (1, CONTEXT_LENGTH))
    expected = model(tokens).logits[0]
    for step_lengths in ([7, 1, 1, 12, 1, 9, 1], [1, 1], [CONTEXT_LENGTH]):
        indices, logits = decode_text(path, tokens, step_lengths)
        assert min(map(compute_sqnr, expected[indices], logits, strict=True)) > 24
    operators = edgequant.inspect(path).methods["forward"].operators
    assert operators["llama::update_cache.out"] == 2 * model.config.num_hidden_layers
    assert not [name for name in operators if "copy_" in name or "clone" in name]


@pytest.fixture(scope="module")
def chat_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    save_language_model(directory / "model")
    arguments = [f"hf:{directory / 'model'}", "--calibration", write_text(directory / "text.txt")]
    arguments += ["--recipe", "int4", "--max-context-length", CONTEXT_LENGTH]
    arguments += ["-o", directory / "chat.pte", "--report", directory / "report.json"]
    assert main(["quantize", *map(str, arguments)]) == 0
    return directory


def test_text_llm_runner_generates_the_greedy_tokens(chat_directory):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(chat_directory)
    tokens = tokenizer("the rose", return_tensors="pt")["input_ids"]
    _, logits = decode_text(chat_directory / "chat.pte", tokens, [tokens.shape[1]])
    runner = TextLLMRunner(str(chat_directory / "chat.pte"), str(chat_directory / "tokenizer.json"))
    token_texts, statistics = [], []
    config = GenerationConfig(echo=False, max_new_tokens=1, temperature=0.0)
    runner.generate("the rose", config, token_texts.append, statistics.append)
    assert token_texts == [tokenizer.decode(logits.argmax())]
    assert statistics[0].num_prompt_tokens == tokens.shape[1]


def test_program_has_metadata_and_four_bit_embedding(chat_directory):
    program = get_runtime().load_program(chat_directory / "chat.pte")
    expected = {"get_max_context_len": CONTEXT_LENGTH, "get_eos_ids": 257, "use_kv_cache": True}
    assert {name: program.load_method(name).execute([])[0] for name in expected} == expected
    operators = edgequant.inspect(chat_directory / "chat.pte").methods["forward"].operators
    assert operators["quantized_decomposed::embedding_4bit.dtype_out"] == 1


def test_report_scores_the_logits(chat_directory):
    report = json.loads((chat_directory / "report.json").read_text())
    scores = report["logits"]
    assert report["min_sqnr"] is None
    assert 0 < scores["kl_divergence"] < 0.05
    assert 0.4 < scores["top1_agreement"] <= 1
    assert scores["perplexity"] == pytest.approx(scores["float_perplexity"], rel=0.1)


def test_evaluate_takes_the_name_and_text(chat_directory, capsys):
    arguments = [chat_directory / "chat.pte", "--reference", f"hf:{chat_directory / 'model'}"]
    arguments += ["--data", chat_directory / "text.txt", "--json"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    assert 10 < json.loads(capsys.readouterr().out)["outputs"]["output 0"] < 30


def test_divergence_decides_the_warning_and_the_search(chat_directory):
    model = edgequant.load_model(f"hf:{chat_directory / 'model'}", max_context_length=16)
    data = list(model.load_data(chat_directory / "text.txt"))
    with pytest.warns(edgequant.AccuracyWarning, match="KL divergence is .* above max_kl=0.0001"):
        edgequant.quantize(model, data, recipe="int4", max_kl=1e-4)
    result = edgequant.quantize(model, data, max_kl=1e-4)
    assert 0 < result.create_report(None).logits.kl_divergence <= 1e-4


def test_chat_example(chat_directory, tmp_path, capfd):
    options = ["--model", chat_directory / "model", "--output", tmp_path / "chat.pte"]
    run_example("chat", chat_directory / "text.txt", "hi", *options, "--max-context-length", 16)
    output = capfd.readouterr().out
    assert "KL divergence" in output
    assert '"prompt_tokens":2' in output


@pytest.mark.parametrize(
    ("model_type", "changes", "context_length", "message"),
    [
        ("llama", {}, 129, "must be 16 to 128"),
        ("bloom", {"vocab_size": 288, "hidden_size": 32, "n_layer": 1}, 16, "KV cache"),
    ],
)
def test_unsupported_models(model_type, changes, context_length, message, tmp_path):
    save_language_model(tmp_path, model_type, **changes)
    with pytest.raises(edgequant.EdgequantError, match=message):
        edgequant.load_model(f"hf:{tmp_path}", max_context_length=context_length)
