"""Runs `benchmarks/arm.py` on a tiny model."""

import importlib
import re
from pathlib import Path

import torch
from torch import nn


def test_both_flows_are_measured_on_both_kinds_of_target(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    batches = [(torch.randn(1, 32),) for _ in range(32)]
    model = nn.Sequential(nn.Linear(32, 32)).eval()
    workload = importlib.import_module("workloads").Workload(model, batches, batches[:2])
    print_measurements = importlib.import_module("arm").print_measurements
    with torch.no_grad():
        print_measurements({"mobilenetv2": lambda: workload}, ["ethos-u55-128"], ["stock", "pt2e"])
        print_measurements({"ds_cnn": lambda: workload}, ["cortex-m55"], ["pt2e"])
    output = capsys.readouterr().out
    assert re.search(r"ethos-u55-128, pt2e: [01]\.\d+ of stock cycles", output)
    assert re.search(r"cortex-m55 .* 0 portable ops, +[34]\d\.\d / +[34]\d\.\d dB", output)
