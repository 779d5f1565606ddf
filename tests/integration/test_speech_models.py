"""Whisper, as one program with an encoder and a decoder."""

import pytest
import torch

import edgequant
from edgequant.cli import main
from edgequant.export.runtime import get_runtime
from edgequant.numerics.metrics import compute_sqnr
from helpers.language_models import run_example, save_whisper, write_clips


@pytest.mark.filterwarnings("ignore::edgequant.AccuracyWarning")
def test_program_matches_transformers(tmp_path, capsys):
    model, clips = save_whisper(tmp_path / "model"), write_clips(tmp_path / "clips")
    path, source = tmp_path / "speech.pte", f"hf:{tmp_path / 'model'}"
    assert main(["quantize", source, "-c", str(clips), "-r", "int8-dynamic", "-o", str(path)]) == 0

    features, tokens = torch.randn(1, 80, 100), torch.randint(256, (1, 8))
    expected = model(features, decoder_input_ids=tokens).logits[0]
    program = get_runtime().load_program(path)
    encoder, decoder = program.load_method("encoder"), program.load_method("decoder")
    memory = [tensor.clone() for tensor in encoder.execute([features])]
    for start, end in ((0, 4), (4, 5), (5, 6), (6, 8)):
        (logits,) = decoder.execute([tokens[:, start:end].clone(), torch.tensor([start]), *memory])
        assert compute_sqnr(expected[end - 1 : end], logits) > 24
    assert (tmp_path / "tokenizer.json").is_file()

    capsys.readouterr()
    run_example(
        "transcribe", path, clips / "0.wav", "--model", tmp_path / "model", "--prompt", "ab"
    )
    assert capsys.readouterr().out.startswith("ab")


def test_invalid_audio(tmp_path):
    save_whisper(tmp_path / "model")
    model = edgequant.load_model(f"hf:{tmp_path / 'model'}")
    with pytest.raises(edgequant.EdgequantError, match=r"directory with \.flac"):
        model.load_data(tmp_path / "model")
    (tmp_path / "clip.wav").write_text("not audio")
    with pytest.raises(edgequant.EdgequantError, match=r"clip\.wav"):
        model.load_data(tmp_path)
