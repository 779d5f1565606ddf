"""Train a small keyword spotter and compile it for an Ethos-U55. Needs the `arm` extra.

So that nothing is downloaded, the "keywords" are four synthetic whistles in noise.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import edgequant

SAMPLE_RATE = 4000
# The pitch at the start and at the end of each whistle, in Hz.
WHISTLES = torch.tensor([[500.0, 1500.0], [1500.0, 500.0], [700.0, 700.0], [1300.0, 1300.0]])


def create_recordings(count: int) -> TensorDataset:
    """Return log spectrograms of one second each, with their labels."""
    labels = torch.randint(len(WHISTLES), (count,))
    start, end = (WHISTLES[labels] + 80 * torch.randn(count, 2)).split(1, dim=1)
    pitch = start + (end - start) * torch.linspace(0, 1, SAMPLE_RATE)
    sound = torch.sin(2 * torch.pi * pitch.cumsum(1) / SAMPLE_RATE) + torch.randn(
        count, SAMPLE_RATE
    )
    spectrum = torch.stft(sound, 64, 128, window=torch.hann_window(64), return_complex=True)
    return TensorDataset(spectrum.abs().log1p()[:, None, :32, :32].contiguous(), labels)


def create_model(width: int = 16) -> nn.Module:
    """Return a depthwise-separable CNN."""

    def create_block(input_channels: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(input_channels, width, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU())

    return nn.Sequential(
        create_block(1, 5, stride=2),
        create_block(width, 3, groups=width, stride=2),
        create_block(width, 1),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(width * 16, len(WHISTLES)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="directory for the results")
    output_directory = parser.parse_args().out
    output_directory.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for sounds, labels in DataLoader(create_recordings(1600), batch_size=32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sounds), labels).backward()
        optimizer.step()
    model.eval()

    # The loader's labels are dropped, and its batches are cut to the example's size of one.
    sounds, labels = create_recordings(40).tensors
    calibration = DataLoader(create_recordings(64), batch_size=32)
    result = edgequant.quantize(model, calibration, "ethos-u55-128", example=sounds[:1])
    result.save(output_directory / "keywords.pte", integer_io=True)
    print(repr(result.report))

    assert result.target.runner
    reference_model = result.target.runner(result.export(integer_io=True))
    codes = result.scales["input input"].codes(sounds)
    scores: Tensor = torch.cat([reference_model(sound[None])[0] for sound in codes])
    for name, logits in {"in float": model(sounds), "on the TOSA reference model": scores}.items():
        print(f"Correct {name}: {int((logits.argmax(1) == labels).sum())} of {len(labels)}")


if __name__ == "__main__":
    main()
