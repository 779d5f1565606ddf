"""Transcribe a clip with a Whisper program, on the ExecuTorch runtime.

edgequant quantize hf:openai/whisper-tiny --calibration CLIP_DIRECTORY -o whisper.pte
python examples/transcribe.py whisper.pte clip.flac
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoFeatureExtractor, AutoTokenizer

from edgequant.data.audio import read_audio
from edgequant.export.runtime import get_runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", type=Path)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--prompt", default="<|en|><|transcribe|><|notimestamps|>")
    args = parser.parse_args()

    extractor = AutoFeatureExtractor.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    audio = read_audio(args.clip, extractor.sampling_rate, extractor.chunk_length)
    features = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt")

    program = get_runtime().load_program(args.program)
    (bos_id,), eos_ids, (max_length,) = (
        program.load_method(name).execute([])
        for name in ("get_bos_id", "get_eos_ids", "get_max_context_len")
    )
    encoder, decoder = program.load_method("encoder"), program.load_method("decoder")
    memory = encoder.execute([features.input_features])
    tokens, start = [bos_id, *tokenizer.encode(args.prompt, add_special_tokens=False)], 0
    while tokens[-1] not in eos_ids and len(tokens) < max_length:
        (logits,) = decoder.execute(
            [torch.tensor([tokens[start:]]), torch.tensor([start]), *memory]
        )
        start = len(tokens)
        tokens.append(int(logits.argmax()))
    print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
