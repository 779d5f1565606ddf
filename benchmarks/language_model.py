"""Quantize a causal language model by name, and measure the saved program.

    python benchmarks/language_model.py build OUTPUT.pte CALIBRATION.txt
    python benchmarks/language_model.py accuracy OUTPUT.pte TEST.txt
    python benchmarks/language_model.py instructions OUTPUT.pte

Accuracy is measured token by token against the float32 model, on the first windows of the text.
Prefill is 128 tokens at position 0, and decode is one token at position 128.
"""

import argparse
import json
import resource
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgequant
import emulator
from edgequant.export.runtime import get_runtime
from edgequant.numerics.logits import compare_logits, summarize_logits

PROMPT_LENGTH = 128


def get_peak_memory_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def build_program(args: argparse.Namespace) -> dict[str, object]:
    """Do what `edgequant quantize hf:NAME` does, and log the CPU time of each stage."""
    stages = set()

    def log_stage(stage: str, fraction: float) -> None:
        if (step := (stage, int(fraction * 4))) not in stages:
            stages.add(step)
            usage = f"{time.process_time():.0f} s, {get_peak_memory_gb():.2f} GB"
            print(f"{stage} {fraction:.0%}: {usage}", file=sys.stderr, flush=True)

    model = edgequant.load_model(f"hf:{args.model}", max_context_length=args.max_context_length)
    data = model.load_data(args.text)
    result = edgequant.quantize(model, data, recipe=args.recipe, progress=log_stage)
    result.save(args.program, progress=log_stage)
    return {
        "cpu_seconds": time.process_time(),
        "peak_memory_gb": get_peak_memory_gb(),
        "file_mb": args.program.stat().st_size / 1e6,
        "summary": result.report.summary,
    }


@torch.no_grad()
def measure_accuracy(args: argparse.Namespace) -> dict[str, object]:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt")
    windows = tokens["input_ids"].split(args.window_length, dim=1)[: args.window_count]
    method = get_runtime().load_program(args.program).load_method("forward")
    terms = []
    for window in windows:
        steps = [
            method.execute((token.clone(), torch.tensor([position])))[0].clone()
            for position, token in enumerate(window.split(1, dim=1))
        ]
        terms.append(compare_logits(model(window).logits[0], torch.cat(steps), window))
        print(f"Window {len(terms)}: {terms[-1]['kl'].mean():.4f}", file=sys.stderr, flush=True)
    return asdict(summarize_logits(terms))


def count_instructions(args: argparse.Namespace) -> dict[str, object]:
    prompt = (torch.arange(PROMPT_LENGTH)[None], torch.tensor([0]))
    steps = [(torch.tensor([[1]]), torch.tensor([PROMPT_LENGTH - 1 + i])) for i in range(2)]
    # The first call with each length includes work that later ones do not repeat.
    *_, decode, prefill = emulator.run_program(
        args.program.read_bytes(), [*steps, prompt], "cortex-a76"
    )
    return {
        "prefill_instructions": prefill.instruction_count,
        "decode_instructions": decode.instruction_count,
        "decode_profile": decode.get_profile(),
    }


def main() -> None:
    commands = {
        "build": build_program,
        "accuracy": measure_accuracy,
        "instructions": count_instructions,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("program", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="int4")
    parser.add_argument("--max-context-length", type=int, default=1024)
    parser.add_argument("--window-count", type=int, default=8)
    parser.add_argument("--window-length", type=int, default=512)
    args = parser.parse_args()
    print(json.dumps(commands[args.command](args), indent=1))


if __name__ == "__main__":
    main()
