import math

import pytest
import torch

from edgequant.evaluation.evaluator import estimate_parts
from edgequant.numerics.metrics import compute_sqnr, estimate_sqnr
from edgequant.numerics.output_metric import OutputMetric


def measure_worst_part(references, outputs):
    metric = OutputMetric(references)
    energies = [metric.measure(*pair) for pair in zip(references, outputs, strict=True)]
    return min(estimate.sqnr for estimate in estimate_parts(energies))


def mask_randomly(fill):
    def apply_mask(y, seed):
        mask = torch.rand(y.shape, generator=torch.Generator().manual_seed(seed)) < 0.3
        return y + mask * fill if fill == -1e4 else y.masked_fill(mask, fill)

    return apply_mask


TRANSFORMS = {
    "identity": lambda y, seed: y,
    "offset": lambda y, seed: y + 1000,
    "offset for each position": lambda y, seed: y + 50 * torch.arange(24.0),
    "log-probabilities": lambda y, seed: y.log_softmax(1),
    **{f"mask {x}": mask_randomly(x) for x in (-100.0, -1e4, -1e9, -math.inf)},
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_without_information_do_not_hide_the_error(name):
    signal, noise = torch.randn(2, 32, 2, 20, 24)
    transform = TRANSFORMS[name]
    references = [transform(y, seed) for seed, y in enumerate(signal)]
    outputs = [transform(y, seed) for seed, y in enumerate(signal + 0.1 * noise)]
    assert measure_worst_part(references, outputs) == pytest.approx(20, abs=0.5)


def test_the_offset_of_each_row_of_logits_does_not_hide_the_error():
    signal, noise = torch.randn(2, 32, 4, 300)
    references = list(signal + 100 * torch.randn(32, 4, 1))
    outputs = [y + 0.1 * error for y, error in zip(references, noise, strict=True)]
    assert measure_worst_part(references, outputs) == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_small_parts_are_judged_apart_along_any_axis(axis):
    signal, noise = torch.randn(2, 32, 6, 6, 6)
    sizes = torch.tensor([300.0, 1, 1, 300, 1, 1]).view(-1, *[1] * (2 - axis))
    references = list(signal * sizes)
    outputs = list(signal * sizes + 0.1 * noise)
    assert measure_worst_part(references, outputs) == pytest.approx(20, abs=0.5)


def test_improbable_classes_and_nearly_dead_channels_are_not_parts():
    logits = torch.randn(32, 4, 10) * 3 - torch.tensor([0.0] * 8 + [12, 20])
    activations = (torch.randn(32, 4, 10) - torch.tensor([0.0] * 9 + [2.2])).relu()
    for references in (logits.softmax(-1), activations):
        outputs = references + 1e-3 * torch.randn_like(references)
        assert measure_worst_part(list(references), list(outputs)) > 40


def test_a_constant_output_is_judged_by_its_value():
    references = [torch.full((3,), 5.0)] * 8
    assert measure_worst_part(references, [y * 1.01 for y in references]) == pytest.approx(
        40, abs=0.1
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda y: y[:, 1:],
        lambda y: y.index_fill(1, torch.tensor([1]), math.nan),
        lambda y: y.index_fill(1, torch.tensor([0]), math.nan),
    ],
)
def test_a_changed_shape_or_a_nan_is_a_failure(damage):
    references = list(torch.randn(8, 2, 6).index_fill(2, torch.tensor([0]), -math.inf))
    assert measure_worst_part(references, list(map(damage, references))) == -math.inf
    assert compute_sqnr(torch.ones(2, 6), damage(torch.ones(2, 6))) == -math.inf


def test_a_mask_may_saturate_but_not_vanish():
    references = list(torch.randn(8, 2, 6).index_fill(2, torch.tensor([0]), -1e9))
    assert measure_worst_part(references, [y.clamp(min=-64) for y in references]) == math.inf
    assert measure_worst_part(references, [y.where(y > -64, 0) for y in references]) < 10


def test_the_standard_error_matches_the_spread_of_repeated_estimates():
    energies = torch.randn(400, 2, 24, 3).square().sum(-1).double()
    estimates = [estimate_sqnr(signal, noise / 100, 72) for signal, noise in energies]
    spread = torch.tensor([estimate.sqnr for estimate in estimates]).std()
    mean_error = sum(estimate.standard_error for estimate in estimates) / len(estimates)
    assert mean_error == pytest.approx(float(spread), rel=0.2)
