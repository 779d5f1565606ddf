"""Runs the quantization flows, and measures their results on the real backends."""

import math

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import edgequant
from edgequant.graph.nodes import get_short_op_name
from edgequant.utils.upstream import pytree
from edgequant_annotators.arguments import get_op_name


class Net(nn.Module):
    """`Net(lambda m, x: m.a(x).relu(), a=nn.Linear(4, 4))`. Tensors become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomize_batch_norm(norm):
    for tensor, low, high in (
        (norm.weight, 0.5, 1.5),
        (norm.bias, -0.3, 0.3),
        (norm.running_mean, -0.3, 0.3),
        (norm.running_var, 0.2, 0.7),
    ):
        tensor.data.uniform_(low, high)
    return norm


def create_batches(*shapes, count=16, dtype=torch.float32):
    return [tuple(torch.randn(shape).to(dtype) for shape in shapes) for _ in range(count)]


def calibrate_and_convert(graph, quantizer, data):
    prepared = prepare_pt2e(graph, quantizer)
    for batch in data:
        prepared(*batch)
    return convert_pt2e(prepared)


def run_pt2e(model, data, recipe=None, target="xnnpack", dynamic_shapes=None, **options):
    """Run the whole PT2E flow. `options` are passed to the `Quantizer`."""
    quantizer = edgequant.Quantizer(target, recipe, **options)
    program = torch.export.export(model, data[0], dynamic_shapes=dynamic_shapes)
    return quantizer.fuse(calibrate_and_convert(quantizer.preprocess(program), quantizer, data))


def run_pt2e_without_warnings(*args, **kwargs):
    """As `run_pt2e`, but `convert_pt2e` neither measures the result nor tries to improve it."""
    return run_pt2e(*args, **kwargs, min_sqnr=None)


def apply_rewrites(model, example, target="xnnpack", dynamic_shapes=None):
    quantizer = edgequant.Quantizer(target)
    return quantizer.transform_for_annotation(
        quantizer.preprocess(torch.export.export(model, example, dynamic_shapes=dynamic_shapes))
    )


def compute_sqnr(expected, actual):
    assert [(x.shape, x.dtype) for x in expected] == [(x.shape, x.dtype) for x in actual]
    signal, result = (torch.cat([x.flatten().double() for x in xs]) for xs in (expected, actual))
    if torch.equal(signal, result):
        return math.inf
    sqnr = float(10 * torch.log10(signal.square().sum() / (signal - result).square().sum()))
    return -math.inf if math.isnan(sqnr) else sqnr  # `min` would skip a NaN


@torch.no_grad()
def measure_sqnr(reference, function, data):
    """Return the SQNR of the worst output."""
    expected = [[x.clone() for x in pytree.tree_leaves(reference(*batch))] for batch in data]
    count = len(expected[0])
    actual = [[x.clone() for x in pytree.tree_leaves(function(*batch))[-count:]] for batch in data]
    return min(
        map(compute_sqnr, zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
    )


def measure_backend_sqnr(model, module, data, target="xnnpack", dynamic_shapes=None):
    """Return the SQNR of the worst output, lowered and run, against the float model."""
    program = torch.export.export(module, data[0], dynamic_shapes=dynamic_shapes)
    return measure_sqnr(model, edgequant.get_target(target).runner(program), data)


def list_lowered_ops(module, example, target="xnnpack", dynamic_shapes=None):
    """Return the ops of the lowered program, with `executorch_call_delegate` for each delegate."""
    program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    lowered = edgequant.get_target(target).lower(program)
    calls = (n for n in lowered.exported_program().graph.nodes if n.op == "call_function")
    return [n.target.__name__ for n in calls if get_op_name(n.target) != "getitem"]


ONE_DELEGATE = ["executorch_call_delegate"]


def find_nodes(module, *names):
    return [
        n for n in module.graph.nodes if n.op == "call_function" and get_short_op_name(n) in names
    ]


def is_integer(node):
    """Return whether the first operand of an op is dequantized."""
    return "dequantize" in get_op_name(node.all_input_nodes[0].target)
