import torch
from torch import nn

from edgequant import quantize
from edgequant.algorithms import BiasCorrection
from edgequant.graph.nodes import get_constant
from helpers.accuracy import run_batches
from helpers.harness import find_nodes


def test_the_mean_error_of_rounded_weights_is_removed():
    model = nn.Sequential(nn.Linear(64, 8, bias=False)).eval()
    data = [(torch.randn(32, 64) + 2,) for _ in range(20)]

    def measure_mean_error(algorithms):
        module = quantize(
            model, data[:16], recipe="a8w4", min_sqnr=None, algorithms=algorithms
        ).module
        return (run_batches(module, data[16:]) - run_batches(model, data[16:])).mean(0).norm()

    assert measure_mean_error([BiasCorrection()]) < 0.2 * measure_mean_error([])


def test_values_that_a_relu_zeroes_do_not_count():
    layer = nn.Conv2d(8, 8, 1)
    layer.weight.data, layer.bias.data = torch.eye(8).view(8, 8, 1, 1), torch.zeros(8)
    # The negative values lie a third of a scale below zero, and so are all rounded up.
    data = [(x.where(y < 0.3, -0.0015),) for x, y in torch.rand(16, 2, 1, 8, 16, 16)]
    model = nn.Sequential(layer, nn.ReLU()).eval()
    module = quantize(model, data, recipe="int8", algorithms=[BiasCorrection()]).module
    (convolution,) = find_nodes(module, "conv2d")
    assert 0 < get_constant(convolution.args[2]).abs().max() < 0.0004
