"""Runs the XNNPACK benchmarks on tiny models."""

import json
import re
import sys

import pytest
import torch
from torch import nn

import costs
import emulator
import instructions
import op_shapes
import runtime
import workloads
import xnnpack


@pytest.fixture
def run_main(monkeypatch, capsys):
    """Return a function that runs a benchmark with a workload `tiny`, and returns its output."""
    batches = [(torch.randn(4, 32),) for _ in range(8)]
    workload = workloads.Workload(nn.Sequential(nn.Linear(32, 32)).eval(), batches, batches[:4])
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", lambda data: workload)
    monkeypatch.setattr(xnnpack, "create_peak_workload", lambda: workload)
    monkeypatch.setattr(runtime, "SECONDS_PER_PROGRAM", 0)

    def run_module(module, *arguments):
        # Other tests may still hold loaded programs, whose thread pool must stay.
        monkeypatch.setattr(module, "set_runtime_thread_count", lambda count: None, raising=False)
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        with torch.no_grad():
            module.main()
        return capsys.readouterr().out

    return run_module


def test_latencies_and_instruction_counts_share_cached_programs(run_main, tmp_path):
    arguments = (tmp_path, "--workloads", "tiny", "--flows", "static", "pt2e", "--keep", tmp_path)
    assert "static: 1.00x the fastest accurate stock choice" in run_main(xnnpack, *arguments)
    assert json.loads((tmp_path / "tiny-pt2e.json").read_text())["sqnr"] > 30
    if not emulator.is_installed():
        pytest.skip("the emulator is not installed")
    output = run_main(instructions, *arguments, "--cpus", "cortex-a76", "--profile")
    assert re.search(r"pt2e .* M instructions, .*\([34]\d\.\d dB on two emulated inputs", output)


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    import plot

    plot.draw_tradeoff({"tiny": {"static": (2, 15), "pt2e": (1, 25)}}, 19, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_op_shapes(run_main):
    output = run_main(op_shapes, "expand_small_power", "--cpus")
    assert re.fullmatch(r"expand_small_power: [\d.]+ to [\d.]+ ms here\n", output)


def test_costs(run_main, monkeypatch):
    monkeypatch.setattr(costs, "BLOCKS", {"tiny": (lambda: [nn.Linear(32, 32)], (4, 32))})
    monkeypatch.setattr(costs, "DEPTH", 1)
    assert "by a factor of" in run_main(costs)
