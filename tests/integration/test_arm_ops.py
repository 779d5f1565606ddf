"""Each op on the TOSA reference model."""

import pytest
import torch

import edgequant
from helpers.arm_ops import GROUPS, create_group_model, create_group_samples
from helpers.harness import compute_sqnr, run_pt2e_without_warnings

MIN_SQNR_DB = 24
# These results are discontinuous, so the rounding of an input can cause a large error.
MIN_SQNR_DB_BY_GROUP = {"rounding": 18, "comparisons": 18}
# Lowering is slow, so only the groups whose int16 lowering differs most run twice.
INT16_GROUPS = ("tables", "reductions", "products", "pools")


@pytest.mark.parametrize(
    ("group", "recipe"),
    [*((group, "int8") for group in GROUPS), *((group, "a16w8") for group in INT16_GROUPS)],
)
def test_ops_are_delegated_and_accurate(group, recipe):
    calls, target = GROUPS[group], edgequant.get_target("tosa")
    model, samples = create_group_model(calls), create_group_samples(calls)
    module = run_pt2e_without_warnings(model, samples, recipe, target)
    runner = target.runner(torch.export.export(module, samples[0]))

    lowered = target.lower(torch.export.export(module, samples[0])).exported_program()
    op_names = {node.target.__name__ for node in lowered.graph.nodes if node.op == "call_function"}
    compute_op_names = {name for name in op_names if "quantize_per" not in name}
    assert compute_op_names == {"executorch_call_delegate", "getitem"}

    outputs = zip(calls, model(*samples[0]), runner(*samples[0]), strict=True)
    sqnr_by_name = {name: compute_sqnr([expected], [actual]) for name, expected, actual in outputs}
    minimum = MIN_SQNR_DB_BY_GROUP.get(group, MIN_SQNR_DB)
    assert all(sqnr >= minimum for sqnr in sqnr_by_name.values()), sqnr_by_name
