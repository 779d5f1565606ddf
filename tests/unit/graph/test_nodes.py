import torch
from torch.export import Dim

from edgequant.graph.editor import Editor
from edgequant.graph.masks import find_masked_tensors, is_mask_input
from edgequant.graph.nodes import count_elements, has_same_shape
from edgequant.graph.traversal import find_reachable
from edgequant_annotators.arguments import get_shape
from helpers.harness import Net, find_nodes


def export_two_inputs(function, dynamic_shapes=None):
    inputs = (torch.randn(4, 4), torch.randn(4, 4))
    module = torch.export.export(Net(function), inputs, dynamic_shapes=dynamic_shapes).module()
    return module, *module.graph.find_nodes(op="placeholder")


def test_dynamic_sizes_are_not_equal_because_their_examples_are():
    shapes = (({0: Dim("first")}, {0: Dim("second")}),)
    module, x, y = export_two_inputs(lambda m, x, y: (x.sin(), y.cos()), shapes)
    assert has_same_shape(x, find_nodes(module, "sin")[0])
    assert not has_same_shape(x, y)
    assert count_elements(x) == 16


def test_a_data_dependent_size_counts_as_one():
    module, _, _ = export_two_inputs(lambda m, x, y: x[y[:, 0] > 0].sin())
    assert count_elements(find_nodes(module, "sin")[0]) == 4


def test_reshape_computes_several_dynamic_sizes():
    shapes = (({0: Dim("rows"), 1: Dim("columns")}, None),)
    module, x, _ = export_two_inputs(lambda m, x, y: x.sin(), shapes)
    (sine,), (rows, columns) = find_nodes(module, "sin"), get_shape(x)
    sine.replace_input_with(x, Editor(sine).reshape(x, [columns, 1, rows]))
    module.recompile()
    assert module(torch.ones(3, 5), torch.ones(4, 4)).shape == (5, 1, 3)


def test_reachability_follows_the_neighbour_function():
    module, x, y = export_two_inputs(lambda m, x, y: (x.sin() + y, y.cos()))
    sine, addition, _ = find_nodes(module, "sin", "add", "cos")
    assert find_reachable([addition], lambda node: node.all_input_nodes) == {addition, sine, x, y}


def test_a_mask_value_reaches_the_softmax_and_no_further():
    module, x, y = export_two_inputs(
        lambda m, x, y: (y.masked_fill(x > 0, -1e9) * 2).softmax(1) @ x
    )
    assert find_masked_tensors(module.graph) == {*find_nodes(module, "masked_fill", "mul")}
    assert is_mask_input(y)
    assert not is_mask_input(x)
