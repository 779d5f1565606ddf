import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgequant import EdgequantError, quantize
from edgequant.algorithms import Equalization
from helpers.harness import Net, create_batches, find_nodes, measure_backend_sqnr, measure_sqnr


def create_uneven_model(activation):
    gain = torch.logspace(-1, 1.5, 8).view(8, 1, 1, 1)
    expand, depthwise = nn.Conv2d(4, 8, 1, bias=False), nn.Conv2d(8, 8, 3, groups=8, bias=False)
    expand.weight.data *= gain
    depthwise.weight.data /= gain
    return Net(
        lambda m, x: m.depthwise(activation(m.expand(x))), expand=expand, depthwise=depthwise
    )


def quantize_to_int8(model, data, target="xnnpack", **options):
    return quantize(model, data, target, "int8", min_sqnr=None, **options).module


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
@pytest.mark.parametrize("activation", [F.relu, F.silu, F.hardswish])
def test_uneven_channels_gain_accuracy(activation, target):
    model, data = create_uneven_model(activation), create_batches((1, 4, 12, 12), count=20)
    plain = measure_sqnr(
        model, quantize_to_int8(model, data[:16], target, algorithms=[]), data[16:]
    )
    module = quantize_to_int8(model, data[:16], target, algorithms=[Equalization()])
    assert measure_backend_sqnr(model, module, data[16:], target) > max(plain + 6, 25)


@pytest.mark.parametrize("activation", [lambda x: x, F.relu], ids=["linear", "relu"])
def test_a_residual_stream_is_one_region_with_no_added_op(activation):
    def forward(m, x):
        stream = activation(m.head(x))
        return m.tail(activation(stream - m.branch(stream)))

    head, branch, tail = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
    gain = torch.logspace(-1, 1, 16)
    for layer in (head, branch):
        layer.weight.data, layer.bias.data = layer.weight * gain[:, None], layer.bias * gain
    for layer in (branch, tail):
        layer.weight.data /= gain
    model = Net(forward, head=head, branch=branch, tail=tail)
    data = create_batches((64, 8), count=20)
    module = quantize_to_int8(model, data[:16])
    assert not find_nodes(module, "mul")
    plain = measure_sqnr(model, quantize_to_int8(model, data[:16], algorithms=[]), data[16:])
    assert measure_backend_sqnr(model, module, data[16:]) > max(plain + 10, 30)


def test_frozen_weights_do_not_depend_on_the_data():
    model = create_uneven_model(F.relu)

    def compute_codes(**options):
        module = quantize_to_int8(model, create_batches((1, 4, 12, 12)), **options)
        return torch.cat([x.flatten() for x in module.buffers() if x.dtype == torch.int8])

    assert torch.equal(compute_codes(frozen=["expand", "depth*"]), compute_codes(frozen="*.weight"))
    assert not torch.equal(compute_codes(), compute_codes(frozen="*.weight"))
    with pytest.raises(EdgequantError, match=r"expand\.weight"):
        compute_codes(frozen="expand.wieght")
