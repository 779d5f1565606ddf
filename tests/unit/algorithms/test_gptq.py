import pytest
import torch
from torch import nn

from edgequant import quantize
from edgequant.algorithms import GPTQ
from edgequant.algorithms.gptq import Moments, Rows
from edgequant.numerics.weights import QuantizedWeight, quantize_weight
from edgequant.scheme import INT8_WEIGHT
from edgequant.targets.xnnpack.support import INT4_GROUPS
from helpers.harness import measure_sqnr


def run_gptq(weight, inputs, residuals, scheme, block_size=4096):
    moments = Moments(weight[None], block_size)
    for index, halves in enumerate(zip(inputs.chunk(2), residuals.chunk(2), strict=True)):
        moments.add_rows(Rows(*(half[None] for half in halves)), index)
    codes, scales = GPTQ().round_weight(weight[None], moments, len(inputs), scheme)
    return QuantizedWeight(codes[0], scales, scheme, 0).dequantize()


@pytest.mark.parametrize("block_size", [160, 60])
def test_it_beats_rounding_to_nearest_on_new_inputs(block_size):
    weight, mixing = (
        torch.randn(32, 160),
        torch.randn(160, 160) * torch.logspace(0, -6, 160)[:, None],
    )
    calibration, test = torch.randn(2, 2048, 160) @ mixing
    rounded = run_gptq(weight, calibration, torch.zeros(2048, 32), INT4_GROUPS, block_size)
    nearest = quantize_weight(weight, INT4_GROUPS, 0).dequantize()
    assert ((rounded - weight) @ test.T).norm() < 0.6 * ((nearest - weight) @ test.T).norm()


def test_reconstruction_follows_systematic_input_errors_but_not_random_ones():
    weight, inputs = torch.randn(32, 64), torch.randn(512, 64)
    after_random = run_gptq(weight, inputs, 0.3 * torch.randn_like(inputs) @ weight.T, INT8_WEIGHT)
    after_systematic = run_gptq(weight, inputs, 0.3 * inputs @ weight.T, INT8_WEIGHT)
    assert (after_random - weight).norm() < 0.03 * weight.norm()
    assert (after_systematic - 1.3 * weight).norm() < 0.08 * weight.norm()


def test_a_layer_learns_to_filter_the_rounding_noise_of_its_input():
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 8), nn.Softmax(-1)).eval()
    model[1].weight.data -= 0.98 * model[1].weight @ model[0].weight @ model[0].weight.pinverse()
    data = [(torch.randint(-99, 99, (512, 4)) / 8,) for _ in range(20)]
    tuned, plain = (
        measure_sqnr(
            model,
            quantize(model, data[:16], recipe="int8", min_sqnr=None, algorithms=x).module,
            data[16:],
        )
        for x in ([GPTQ()], [])
    )
    assert tuned > plain + 6


def test_a_layer_of_any_width_is_rounded(caplog):
    caplog.set_level("INFO", "edgequant.algorithms")
    quantize(nn.Sequential(nn.Linear(9000, 4)).eval(), torch.randn(16, 9000), recipe="int8")
    assert "GPTQ: applied 1" in caplog.text
