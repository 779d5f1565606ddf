"""Quantize a sentence encoder of your own making, then evaluate and benchmark the saved program."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import edgequant

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKEN_COUNT = 32
TEST_SENTENCE_COUNT = 8


class Encoder(nn.Module):
    """Returns the mean of the token embeddings of a sentence."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).float()
        return (tokens * weights).sum(1) / weights.sum(1)


def tokenize_sentences(name: str, sentences: list[str]) -> dict[str, Tensor]:
    """Return the inputs of `Encoder`, with one row for each sentence."""
    tokens = AutoTokenizer.from_pretrained(name)(
        sentences,
        padding="max_length",
        max_length=TOKEN_COUNT,
        truncation=True,
        return_tensors="pt",
    )
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="directory for the results")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face text encoder")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    path, float_path = args.out / "minilm.pte", args.out / "minilm-float.pte"

    sentences = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
    calibration = tokenize_sentences(args.model, sentences[:-TEST_SENTENCE_COUNT])
    test = tokenize_sentences(args.model, sentences[-TEST_SENTENCE_COUNT:])
    model = Encoder(args.model).eval()

    result = edgequant.quantize(model, calibration)
    result.save(path)
    result.report.save(args.out / "minilm.html")

    float_program = torch.export.export(model, (), {key: x[:1] for key, x in test.items()})
    result.target.lower(float_program).to_executorch().save(str(float_path))

    print(edgequant.evaluate(path, model, test), end="\n\n")
    print(edgequant.benchmark(float_path, path), end="\n\n")
    print(f"Program: {path}\nReport:  {args.out / 'minilm.html'}")


if __name__ == "__main__":
    main()
