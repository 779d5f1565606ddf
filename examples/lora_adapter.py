"""Quantize a language model, and keep its LoRA adapter in a .ptd file of its own."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgequant

TOKEN_COUNT = 32
RANK = 8


class Lora(nn.Module):
    """A layer plus a low-rank update. The update is random: load your trained weights."""

    def __init__(self, base: nn.Module, in_features: int, out_features: int) -> None:
        super().__init__()
        self.base = base
        self.lora_down = nn.Linear(in_features, RANK, bias=False)
        self.lora_up = nn.Linear(RANK, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_up(self.lora_down(x))


class NextToken(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name)
        for block in self.model.transformer.h:
            block.attn.c_attn = Lora(block.attn.c_attn, *block.attn.c_attn.weight.shape)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids, use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="directory for the results")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    text = Path(__file__).with_name("sentences.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt")["input_ids"][0]
    test, *calibration = ids.unfold(0, TOKEN_COUNT, TOKEN_COUNT).contiguous().split(1)
    model = NextToken(args.model).eval()

    # Dynamic activations have no stored scales, so the base weights suit any adapter.
    result = edgequant.quantize(model, calibration, recipe="int8-dynamic")
    program, adapter = result.save(
        args.out / "gpt2.pte", external=lambda name: "adapter" if "lora" in name else None
    )

    from executorch.runtime import Runtime

    method = Runtime.get().load_program(program, data_path=adapter).load_method("forward")
    matches = method.execute([test])[0].argmax(-1) == model(test).argmax(-1)
    for path in (program, adapter):
        print(f"{path}: {path.stat().st_size / 1e6:.2f} MB")
    print(f"The next token matches float at {int(matches.sum())} of {TOKEN_COUNT} test positions.")


if __name__ == "__main__":
    main()
