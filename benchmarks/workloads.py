"""The benchmark models, each with calibration inputs, test inputs and a task score."""

import csv
import io
import math
import random
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

import networks

type Batch = tuple[Tensor, ...]


@dataclass
class Workload:
    model: nn.Module
    calibration: list[Batch]
    test: list[Batch]
    # The task metric, given the first output on each test input.
    score: Callable[[list[Tensor]], float] = lambda outputs: math.nan

    @cached_property
    def expected(self) -> list[Tensor]:
        """The float model's output on each test input."""
        with torch.no_grad():
            return [self.model(*batch) for batch in self.test]


def _create_top1_score(labels: Sequence[int] | np.ndarray) -> Callable[[list[Tensor]], float]:
    targets = torch.as_tensor(labels)
    return lambda outputs: 100 * float((torch.cat(outputs).argmax(1) == targets).float().mean())


def _read_image(archive: zipfile.ZipFile, name: str) -> Image.Image:
    return Image.open(io.BytesIO(archive.read(name))).convert("RGB")


def load_classifier(name: str, data: Path) -> Workload:
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    labels = random.Random(0).sample(range(1000), 264)
    with zipfile.ZipFile(data / "imagenet/images.zip") as archive:
        batches = [(transform(_read_image(archive, f"{label:04}.jpg"))[None],) for label in labels]
    return Workload(model, batches[:64], batches[64:], _create_top1_score(labels[64:]))


def _sample_tiles(path: Path, count: int) -> list[tuple[Tensor, Tensor]]:
    """Random 64x64 tiles, each with its original at twice the size."""
    generator, tiles = random.Random(0), []
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith("_lr.png"))
        for index in range(count):
            name = names[index % len(names)]
            low_res, high_res = (
                torch.tensor(np.array(_read_image(archive, file))).permute(2, 0, 1)[None].float()
                for file in (name, name.replace("_lr", "_hr"))
            )
            y, x = (generator.randrange(size - 63) for size in low_res.shape[2:])
            low_res, high_res = (
                low_res[..., y : y + 64, x : x + 64],
                high_res[..., 2 * y :, 2 * x :],
            )
            tiles.append((low_res.contiguous(), high_res[..., :128, :128]))
    return tiles


def load_edsr(data: Path) -> Workload:
    directory, model = data / "super_resolution", networks.Edsr()
    model.load_state_dict(load_file(directory / "edsr_f32b5.safetensors"))
    test = _sample_tiles(directory / "set5.zip", 24)
    luma = torch.tensor([65.481, 128.553, 24.966]).view(3, 1, 1) / 255

    def compute_psnr(outputs: list[Tensor]) -> float:
        pairs = zip(outputs, test, strict=True)
        errors = [
            ((actual.round() - target) * luma).sum(1)[:, 2:-2, 2:-2]
            for actual, (_, target) in pairs
        ]
        return float(np.mean([10 * math.log10(255**2 / e.square().mean()) for e in errors]))

    calibration = [(low_res,) for low_res, _ in _sample_tiles(directory / "set14.zip", 64)]
    return Workload(model.eval(), calibration, [(low_res,) for low_res, _ in test], compute_psnr)


def _read_sentences(name: str, path: Path, count: int) -> tuple[list[Batch], list[int]]:
    from transformers import AutoTokenizer

    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:count]
    tokenize = AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": 64, "truncation": True}
    encoded = [tokenize(row["sentence"], return_tensors="pt", **options) for row in rows]
    return [(e.input_ids, e.attention_mask) for e in encoded], [int(r["label"]) for r in rows]


def load_distilbert(data: Path) -> Workload:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = networks.FirstOutput(AutoModelForSequenceClassification.from_pretrained(name))
    calibration, _ = _read_sentences(name, data / "sst2/calibration.tsv", 64)
    test, labels = _read_sentences(name, data / "sst2/dev.tsv", 200)
    return Workload(model.eval(), calibration, test, _create_top1_score(labels))


def load_minilm(data: Path) -> Workload:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = networks.MaskedMean(AutoModel.from_pretrained(name))
    calibration, _ = _read_sentences(name, data / "sst2/calibration.tsv", 64)
    return Workload(model.eval(), calibration, _read_sentences(name, data / "sst2/dev.tsv", 200)[0])


_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WINDOW_LENGTH = 128


def _read_token_windows(path: Path, count: int) -> list[Tensor]:
    from transformers import AutoTokenizer

    text = path.read_text(encoding="utf-8")[:30_000]
    ids = AutoTokenizer.from_pretrained(_LANGUAGE_MODEL)(text, return_tensors="pt").input_ids
    return [window.clone() for window in ids.split(_WINDOW_LENGTH, dim=1)[:count]]


def _create_perplexity_score(windows: list[Tensor]) -> Callable[[list[Tensor]], float]:
    def compute_perplexity(outputs: list[Tensor]) -> float:
        pairs = zip(torch.cat(outputs, dim=1)[0].split(_WINDOW_LENGTH), windows, strict=True)
        return math.exp(np.mean([float(F.cross_entropy(y[:-1], ids[0, 1:])) for y, ids in pairs]))

    return compute_perplexity


def load_smollm2(data: Path) -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        _LANGUAGE_MODEL, dtype=torch.float32, use_cache=False
    )
    calibration = _read_token_windows(data / "wikitext2/calibration.txt", 32)
    test = _read_token_windows(data / "wikitext2/test.txt", 12)
    batches = ([(window,) for window in windows] for windows in (calibration, test))
    return Workload(networks.FirstOutput(model).eval(), *batches, _create_perplexity_score(test))


def load_smollm2_decoder(data: Path) -> Workload:
    """One token at a time, with a key-value cache."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL, dtype=torch.float32)
    calibration = _read_token_windows(data / "wikitext2/calibration.txt", 1)
    test = _read_token_windows(data / "wikitext2/test.txt", 3)
    steps = (
        [
            (ids[:, [index]], torch.tensor([index]))
            for ids in windows
            for index in range(_WINDOW_LENGTH)
        ]
        for windows in (calibration, test)
    )
    return Workload(
        networks.Decoder(model, _WINDOW_LENGTH).eval(), *steps, _create_perplexity_score(test)
    )


def load_ds_cnn(data: Path) -> Workload:
    model, arrays = networks.DsCnn(), np.load(data / "tiny/kws.npz")
    model.load_state_dict(load_file(data / "tiny/ds_cnn.safetensors"), strict=False)
    features = (arrays["features"].astype(np.float32) - arrays["zero_point"]) * arrays["scale"]
    batches = [(torch.tensor(x, dtype=torch.float32)[None, None],) for x in features]
    return Workload(
        model.eval(), batches[:64], batches[64:564], _create_top1_score(arrays["labels"][64:564])
    )


def load_resnet8(data: Path) -> Workload:
    model, arrays = networks.ResNet8(), np.load(data / "tiny/cifar10.npz")
    model.load_state_dict(load_file(data / "tiny/resnet8.safetensors"))
    calibration, test = (
        [(torch.tensor(x).permute(2, 0, 1)[None].float().contiguous(),) for x in images]
        for images in (arrays["calibration_images"][:64], arrays["test_images"][:500])
    )
    return Workload(
        model.eval(), calibration, test, _create_top1_score(arrays["test_labels"][:500])
    )


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "resnet18": partial(load_classifier, "resnet18.a1_in1k"),
    "mobilenetv2": partial(load_classifier, "mobilenetv2_100.ra_in1k"),
    "mobilenetv3": partial(load_classifier, "mobilenetv3_large_100.ra_in1k"),
    "efficientnet_b0": partial(load_classifier, "efficientnet_b0.ra_in1k"),
    "edsr": load_edsr,
    "deit_tiny": partial(load_classifier, "deit_tiny_patch16_224.fb_in1k"),
    "distilbert": load_distilbert,
    "minilm": load_minilm,
    "smollm2": load_smollm2,
    "smollm2_decoder": load_smollm2_decoder,
    "ds_cnn": load_ds_cnn,
    "resnet8": load_resnet8,
}
