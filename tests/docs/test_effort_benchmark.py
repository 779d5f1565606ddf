"""Runs `benchmarks/effort.py` and the modules that all benchmarks share, on tiny inputs."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def workload(import_benchmark):
    batches = [(torch.randn(1, 32),) for _ in range(32)]
    model = nn.Sequential(nn.Linear(32, 32)).eval()
    return import_benchmark("workloads").Workload(model, batches, batches[:4])


@pytest.mark.parametrize("flow", ["dynamic", "torchao-int4", "quantize:int8"])
def test_a_flow_quantizes(flow, workload, import_benchmark):
    flows = import_benchmark("flows")
    outputs = flows.compute_outputs(flows.quantize_for_xnnpack(flow, workload), workload.test)
    assert 15 < flows.compute_sqnr(workload.expected, outputs) < 60


def test_effort(workload, import_benchmark, capsys):
    effort = import_benchmark("effort")
    effort.print_time({"linear": lambda: workload})
    effort.print_growth(block_count=1)
    effort.print_memory(lambda: workload)
    assert re.search(r"(?s)linear .*upstream.*\nall .* 10 blocks.*Imports", capsys.readouterr().out)


def test_a_workload_loads_its_files_and_scores_outputs(import_benchmark, tmp_path):
    model = import_benchmark("networks").ResNet8()
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    labels = model(torch.tensor(images).permute(0, 3, 1, 2).float()).argmax(1).numpy()
    labels[0] = (labels[0] + 1) % 10
    (tmp_path / "tiny").mkdir()
    save_file(model.state_dict(), tmp_path / "tiny/resnet8.safetensors")
    arrays = {"calibration_images": images, "test_images": images, "test_labels": labels}
    np.savez(tmp_path / "tiny/cifar10.npz", **arrays)
    workload = import_benchmark("workloads").WORKLOADS["resnet8"](tmp_path)
    assert workload.score(workload.expected) == 75
