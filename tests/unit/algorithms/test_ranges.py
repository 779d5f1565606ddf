import torch

from edgequant import quantize
from edgequant.algorithms import MinMaxRanges, SensitivityWeightedRanges
from helpers.harness import Net, create_batches


def test_ranges_follow_the_values_that_matter():
    weight = torch.tensor([[1e-4] + [1.0] * 15])
    model = Net(lambda m, x: torch.nn.functional.linear(x, m.weight), weight=weight)
    data = [(x * torch.tensor([30.0] + [1.0] * 15),) for (x,) in create_batches((256, 16))]

    def get_input_range(algorithm):
        result = quantize(model, data, recipe="int8", min_sqnr=None, algorithms=[algorithm])
        return next(iter(result.scales.values())).abs_max

    assert get_input_range(MinMaxRanges()) > 90
    assert get_input_range(SensitivityWeightedRanges(sensitivity_weight=1.0)) < 10
