"""Small models and measurements for the tests of accuracy."""

import torch
from torch import nn

import edgequant
from edgequant.conversion.state import QuantizationState
from edgequant.statistics.histogram import Histogram
from helpers.harness import Net, apply_rewrites


def create_mlp(input_size=16, output_size=4):
    return nn.Sequential(nn.Linear(input_size, 48), nn.ReLU(), nn.Linear(48, output_size)).eval()


def create_mlp_with_head(head, output_size):
    return Net(lambda m, x: head(m.mlp(x)), mlp=create_mlp(16, output_size))


def create_model_with_one_sensitive_op():
    def forward(m, x):
        y = m.b(m.a(x).relu()).relu()
        return m.d((m.c(y) + m.offset).sin())

    layers = {name: nn.Linear(32, 32) for name in "abcd"}
    return Net(forward, offset=torch.linspace(0, 300, 32), **layers)


def load_backend(result):
    """Return a function that runs the lowered result, and returns its last output."""
    run = result.target.runner(result.export())
    return lambda *inputs: run(*inputs)[-1].clone()


@torch.no_grad()
def run_batches(function, batches):
    return torch.cat([function(*batch) for batch in batches])


def compute_centred_sqnr(expected, actual):
    """Return the SQNR of the variation along the first axis."""
    return float(20 * ((expected - expected.mean(0)).norm() / (expected - actual).norm()).log10())


def create_histogram(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add_batch(batch)
    return histogram


def create_plan(model, example, target="xnnpack", recipe="int8"):
    graph = apply_rewrites(model, example, target)
    return edgequant.Quantizer(target, recipe).plan(graph)


def create_state(model, example, target="xnnpack", recipe="int8"):
    """Return a state without histograms."""
    plan = create_plan(model, example, target, recipe)
    module = next(iter(plan)).graph.owning_module
    return QuantizationState(module, edgequant.get_target(target), plan)
