"""Programs on ExecuTorch's aarch64 runtime, with the kernels that phones use."""

import pytest
import torch
from torch import nn

import emulator
from helpers.harness import Net, compute_sqnr, create_batches, run_pt2e
from runtime import Program

pytestmark = pytest.mark.skipif(
    not emulator.is_installed(), reason="`python benchmarks/emulator.py` installs the emulator"
)


@pytest.fixture(scope="module")
def mixed_program():
    """A model with a static convolution and a dynamic linear, its data and its program."""
    torch.manual_seed(0)
    model = Net(
        lambda m, x: (m.head(m.norm(m.conv(x).relu().flatten(2))), x.argmax(1)),
        conv=nn.Conv2d(8, 16, 3),
        norm=nn.LayerNorm(64),
        head=nn.Linear(64, 32),
    )
    batches = create_batches((1, 8, 10, 10), count=8)
    return model, batches, Program.from_module(run_pt2e(model, batches), batches[0]).buffer


@pytest.mark.parametrize("cpu", ["cortex-a53", *emulator.CPUS])
def test_a_program_is_right_on_each_cpu(mixed_program, cpu):
    model, batches, program = mixed_program
    for batch, call in zip(
        batches[:2], emulator.run_program(program, batches[:2], cpu), strict=True
    ):
        logits, indices = model(*batch)
        assert compute_sqnr([logits.detach()], call.outputs[:1]) > 30
        assert torch.equal(call.outputs[1], indices)


def test_instruction_counts_are_reproducible(mixed_program):
    _, batches, program = mixed_program
    first, second = (emulator.measure_call(program, batches[0]) for _ in range(2))
    assert first.instruction_count == pytest.approx(second.instruction_count, rel=0.01)
    assert (
        first.instruction_count
        < emulator.measure_call(program, batches[0], "cortex-a53").instruction_count
    )
    assert any(name.startswith("kai_run_matmul") for name in first.get_profile())


def test_a_program_that_does_not_load_raises():
    with pytest.raises(RuntimeError, match="loading failed"):
        emulator.run_program(b"not a program" * 8, [])
