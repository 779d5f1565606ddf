import json

import pytest
import torch
import transformers
from PIL import Image
from torchvision import transforms

import edgequant
from edgequant import EdgequantError
from edgequant.cli import main
from helpers.pretrained import save_bert, save_images, save_timm_model


def test_a_timm_model_goes_from_its_name_to_an_evaluation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, name = save_timm_model(tmp_path / "model")
    save_images(tmp_path / "images/dog", 32)
    steps = [transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()]
    preprocess = transforms.Compose([*steps, transforms.Normalize([0.1, 0.2, 0.3], [0.5] * 3)])
    expected = torch.stack([preprocess(Image.open(f"images/dog/{i}.png")) for i in range(32)])
    assert torch.equal(next(edgequant.load_model(f"timm:{name}").load_data("images")), expected[:1])

    assert main(["quantize", f"timm:{name}", "-c", "images", "-o", "model.pte"]) == 0
    capsys.readouterr()
    arguments = ["--reference", f"timm:{name}", "--data", "images", "--min-sqnr", "15", "--json"]
    assert main(["evaluate", "model.pte", *arguments]) == 0
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    assert accuracy["reference"] == (model(expected).argmax(1) == 1).double().mean()


def test_a_sentence_encoder_pools_as_its_configuration_says(tmp_path):
    model = save_bert(tmp_path)
    (text := tmp_path / "text.txt").write_text("ab c\r\n\r\nd\r\n", "utf-8-sig")
    hidden = model(torch.tensor([[2, 5, 32, 7, 3]])).last_hidden_state

    def embed_first_line():
        loaded = edgequant.load_model(f"hf:{tmp_path}", sequence_length=8)
        first, _ = loaded.load_data(text)
        assert first["input_ids"].shape == (1, 8)
        return loaded.program.module()(**first)["embedding"]

    torch.testing.assert_close(embed_first_line(), hidden.mean(1))
    modules = [{"type": f"models.{kind}", "path": kind} for kind in ("Pooling", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    torch.testing.assert_close(embed_first_line(), hidden[:, 0] / hidden[:, 0].norm())
    (tmp_path / "Pooling/config.json").write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(EdgequantError, match="pooling_mode_max_tokens"):
        embed_first_line()


def test_a_text_classifier_takes_pairs(tmp_path):
    model = save_bert(tmp_path, "BertForSequenceClassification")
    (tmp_path / "text.txt").write_text("a\tb")
    loaded = edgequant.load_model(f"hf:{tmp_path}", sequence_length=8)
    (inputs,) = loaded.load_data(tmp_path / "text.txt")
    segments = torch.tensor([[0, 0, 0, 1, 1]])
    expected = model(torch.tensor([[2, 5, 3, 6, 3]]), token_type_ids=segments).logits
    torch.testing.assert_close(loaded.program.module()(**inputs)["logits"], expected)
    with pytest.raises(EdgequantError, match="sequence_length must be 3 to 64"):
        edgequant.load_model(f"hf:{tmp_path}", sequence_length=65)


def test_an_image_model_uses_its_processor(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = edgequant.load_model(f"hf:{tmp_path}")
    (pixels,) = loaded.load_data(save_images(tmp_path / "images", 1))
    expected = model(**processor(Image.open(tmp_path / "images/0.png"), return_tensors="pt"))
    torch.testing.assert_close(loaded.program.module()(pixels)["logits"], expected.logits)


def test_errors_name_the_model(tmp_path):
    with pytest.raises(EdgequantError, match="Cannot load timm:no_such_net: Unknown model"):
        edgequant.load_model("timm:no_such_net")
    transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]).save_pretrained(tmp_path)
    with pytest.raises(EdgequantError, match="is a Wav2Vec2ForCTC, and hf: loads only"):
        edgequant.load_model(f"hf:{tmp_path}")
