"""Tiny models and data, and a function that runs a saved program."""

import torch
from torch import nn

from edgequant.graph.provenance import get_provenance


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 8, 3)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
        self.head = nn.Linear(128, 10)
        self.eval()

    def forward(self, pixels):
        return self.head(self.body(self.stem(pixels).relu()).flatten(1))


class MaskedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)

    def forward(self, x, mask=None):
        return self.layer(x) if mask is None else self.layer(x) * mask


def create_images(count=8):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def run_program(path, *inputs, data=None):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path, data_path=data)
    return program.load_method("forward").execute(inputs)


def compute_tensor_sqnr(expected, actual):
    """The SQNR in dB, computed independently of the code under test."""
    assert actual.shape == expected.shape
    return float(20 * (expected.norm() / (expected - actual).norm()).log10().detach())


def get_formats(quantizer, model, *example):
    """Each op's `Format`, or `None`, by name."""
    graph = torch.export.export(model, example).module()
    plan = quantizer.plan(quantizer.transform_for_annotation(graph))
    return {get_provenance(node).name: config.format for node, config in plan.items()}
