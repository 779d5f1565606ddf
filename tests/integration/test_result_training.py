"""Quantization-aware training that continues from a result."""

import pytest
import torch
from torch import nn

from edgequant import EdgequantError, Result, prepare_training, quantize
from edgequant.numerics.metrics import compute_energies


def create_model():
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 6))
    return nn.Sequential(*layers).eval()


DATA = torch.randn(96, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def quantize_model(target="xnnpack", recipe="a8w4"):
    return quantize(create_model(), list(DATA[:32].split(2)), target, recipe, min_sqnr=None)


@pytest.fixture(scope="module")
def result():
    return quantize_model()


def run_module(module):
    return torch.cat([module(x) for x in DATA.split(2)])


def train_model(student, expected, step_count):
    optimizer = torch.optim.Adam(student.parameters(), 2e-2)
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.mse_loss(student(DATA), expected).backward()
        optimizer.step()


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_it_starts_as_the_result_at_any_batch_size(result, batch_size):
    expected = run_module(result.module)[:batch_size]
    torch.testing.assert_close(prepare_training(result)(DATA[:batch_size]), expected)


@pytest.mark.parametrize(
    ("target", "recipe"),
    [("xnnpack", "a8w4"), ("xnnpack", "int4"), ("xnnpack-arm64", "float16"), ("tosa", "int8")],
)
def test_training_reaches_the_saved_program(target, recipe, tmp_path):
    result = quantize_model(target, recipe)
    before = run_module(result.module)
    expected = 0.8 * create_model()(DATA).detach().roll(1, 1)
    student = prepare_training(result)
    train_model(student, expected, 30)

    trained = student.create_result()
    actual = run_module(trained.module)
    assert (actual - expected).norm() < 0.5 * (before - expected).norm()
    signal, noise = compute_energies(student(DATA).detach(), actual)
    assert noise < 1e-3 * signal
    assert torch.equal(run_module(result.module), before)
    assert trained.sqnr["output 0"] < 5 < result.sqnr["output 0"]
    assert trained.report.algorithms[-1].name == "Training"
    trained.save(tmp_path / "model.pte", integer_io=recipe in ("a8w4", "int8"))


def test_a_step_does_not_destroy_small_weights():
    model, data = create_model(), 1000 * DATA
    model[0].weight.data /= 1000
    student = prepare_training(quantize(model, list(data[:32].split(2)), recipe="int8"))
    optimizer = torch.optim.Adam(student.parameters(), 1e-3)
    nn.functional.mse_loss(student(data), model(data).detach()).backward()
    optimizer.step()
    signal, noise = compute_energies(model(data).detach(), student(data).detach())
    assert noise < 1e-2 * signal


def test_training_resumes_from_checkpoints(result, tmp_path):
    student = prepare_training(result)
    train_model(student, torch.zeros(len(DATA), 6), 3)
    result.save_checkpoint(tmp_path / "result.safetensors")
    resumed = prepare_training(Result.load_checkpoint(tmp_path / "result.safetensors"))
    resumed.load_state_dict(student.state_dict())
    assert torch.equal(resumed(DATA), student(DATA))


def test_diverged_weights_are_refused(result):
    student = prepare_training(result)
    next(x for x in student.parameters() if x.requires_grad).data.fill_(torch.nan)
    with pytest.raises(EdgequantError, match="Training diverged"):
        student.create_result()
