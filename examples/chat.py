"""Quantize a chat model to 4 bits, and ask it a question in ExecuTorch's runner.

python examples/chat.py calibration.txt "What is the capital of France?"
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer

import edgequant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calibration", type=Path, help="a text file of some thousand words")
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-context-length", type=int, default=1024)
    parser.add_argument("--output", type=Path, default=Path("chat.pte"))
    args = parser.parse_args()

    model = edgequant.load_model(f"hf:{args.model}", max_context_length=args.max_context_length)
    result = edgequant.quantize(model, model.load_data(args.calibration), recipe="int4")
    result.save(args.output)
    print(result.report)

    # `save` has registered the quantized and LLM kernels, which the runner needs.
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    tokenizer = AutoTokenizer.from_pretrained(args.output.parent)
    prompt = args.question
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": args.question}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    runner = TextLLMRunner(str(args.output), str(args.output.with_name("tokenizer.json")))
    runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=64, temperature=0.0))


if __name__ == "__main__":
    main()
