"""Recover a sentence encoder's accuracy at 4-bit weights, by quantization-aware training.

The quantized model learns to imitate the float one, so it needs text but no labels. The text is
Python's own language reference, which comes with Python. The test sentences are everyday English.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from quickstart import DEFAULT_MODEL, Encoder, tokenize_sentences
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import edgequant

BATCH_SIZE = 20


def create_batches(name: str, sentences: list[str]) -> list[tuple[Tensor, Tensor]]:
    """Return the token ids and attention masks of each full batch."""
    tokens = tokenize_sentences(name, sentences)
    ids, masks = (tokens[key].split(BATCH_SIZE) for key in ("input_ids", "attention_mask"))
    return [batch for batch in zip(ids, masks, strict=True) if len(batch[0]) == BATCH_SIZE]


def train_and_convert(model: nn.Module, data: list[tuple[Tensor, Tensor]], steps: int) -> nn.Module:
    """Distill `model` into a copy with 4-bit weights, and return the converted copy."""
    quantizer = edgequant.Quantizer("xnnpack", "int4", qat=True)
    graph = quantizer.preprocess(torch.export.export(model, data[0]))
    student = prepare_qat_pt2e(graph, quantizer)
    optimizer = torch.optim.Adam(student.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, max(steps, 1))
    for index in torch.randint(len(data), (steps,)):
        with torch.no_grad():
            expected = model(*data[index])
        optimizer.zero_grad()
        nn.functional.mse_loss(student(*data[index]), expected).backward()
        optimizer.step()
        schedule.step()
    return quantizer.fuse(convert_pt2e(student))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face text encoder")
    args = parser.parse_args()

    torch.manual_seed(0)
    text = sorted(set(" ".join(" ".join(topics.values()).split()).split(". ")))
    data = create_batches(args.model, [text[index] for index in torch.randperm(len(text))])
    test_text = Path(__file__).with_name("sentences.txt").read_text("utf-8")
    test = create_batches(args.model, test_text.splitlines())
    model, lower_and_load = Encoder(args.model).eval(), edgequant.get_target("xnnpack").runner
    assert lower_and_load
    with torch.no_grad():
        expected = torch.cat([model(*batch) for batch in test])

    for count in (0, args.steps):
        run = lower_and_load(torch.export.export(train_and_convert(model, data, count), test[0]))
        actual = torch.cat([run(*batch)[0].clone() for batch in test])
        sqnr = 20 * (expected.norm() / (actual - expected).norm()).log10()
        cosine = torch.cosine_similarity(actual, expected).mean()
        print(f"After {count:3} steps, on ExecuTorch: {sqnr:.1f} dB, cosine to float {cosine:.4f}")


if __name__ == "__main__":
    main()
