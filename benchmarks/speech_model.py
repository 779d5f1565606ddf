"""Quantize Whisper by name, and compare the word error rates of the program and the float model.

    python benchmarks/speech_model.py OUTPUT.pte CALIBRATION_CLIPS TEST_CLIPS TRANSCRIPTS.tsv

The transcripts have the columns `file` and `text`. Both models decode greedily, in English.
"""

import argparse
import csv
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoProcessor, WhisperForConditionalGeneration

import edgequant
from edgequant.data.audio import find_audio_files, read_audio
from edgequant.export.runtime import get_runtime

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MAX_TOKEN_COUNT = 96

# Takes the tokens so far, and how many of them it has seen. Returns the next token's logits.
type Decoder = Callable[[list[int], int], Tensor]


def count_word_errors(expected: list[str], actual: list[str]) -> int:
    """Return the Levenshtein distance."""
    row = list(range(len(actual) + 1))
    for word in expected:
        previous, row = row, [row[0] + 1]
        for index, other in enumerate(actual):
            row.append(min(previous[index] + (word != other), previous[index + 1] + 1, row[-1] + 1))
    return row[-1]


def split_words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def decode_greedily(decoder: Decoder, prompt: list[int], eos_id: int) -> list[int]:
    tokens, start = list(prompt), 0
    while tokens[-1] != eos_id and len(tokens) < MAX_TOKEN_COUNT:
        logits, start = decoder(tokens, start), len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens


@torch.no_grad()
def measure_word_error_rates(args: argparse.Namespace) -> dict[str, float]:
    processor = AutoProcessor.from_pretrained(args.model)
    model = WhisperForConditionalGeneration.from_pretrained(args.model, dtype=torch.float32)
    program = get_runtime().load_program(args.program)
    encoder, decoder = program.load_method("encoder"), program.load_method("decoder")

    def start_program(features: Tensor) -> Decoder:
        memory = encoder.execute([features])
        return lambda tokens, start: decoder.execute(
            [torch.tensor([tokens[start:]]), torch.tensor([start]), *memory]
        )[0]

    def start_float_model(features: Tensor) -> Decoder:
        hidden, cache = model.model.encoder(features), None

        def compute_logits(tokens: list[int], start: int) -> Tensor:
            nonlocal cache
            new_tokens = torch.tensor([tokens[start:]])
            output = model(encoder_outputs=hidden, decoder_input_ids=new_tokens, cache=cache)
            cache = output.cache
            return output.logits[0, -1]

        return compute_logits

    with args.transcripts.open(encoding="utf-8") as file:
        texts = {row["file"]: row["text"] for row in csv.DictReader(file, delimiter="\t")}
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    models = {"program": start_program, "float": start_float_model}
    error_counts, word_count = dict.fromkeys(models, 0), 0
    for path in find_audio_files(args.test_directory):
        audio = read_audio(path, 16_000, 30)
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        expected = split_words(texts[path.name])
        word_count += len(expected)
        for name, start_model in models.items():
            tokens = decode_greedily(start_model(features), prompt, model.config.eos_token_id)
            text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
            error_counts[name] += count_word_errors(expected, split_words(text))
        print(f"{word_count} words: {error_counts}", file=sys.stderr, flush=True)
    return {f"{name}_word_error_rate": count / word_count for name, count in error_counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("program", "calibration_directory", "test_directory", "transcripts"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--reuse", action="store_true", help="measure an existing program")
    args = parser.parse_args()
    if not args.reuse:
        model = edgequant.load_model(f"hf:{args.model}")
        result = edgequant.quantize(model, model.load_data(args.calibration_directory))
        result.save(args.program)
        print(result.report.summary, file=sys.stderr, flush=True)
    file_mb = args.program.stat().st_size / 1e6
    print(json.dumps({"file_mb": file_mb, **measure_word_error_rates(args)}, indent=1))


if __name__ == "__main__":
    main()
