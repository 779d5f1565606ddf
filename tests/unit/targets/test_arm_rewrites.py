"""The decompositions and the Arm and Cortex-M rewrites leave float results unchanged."""

import pytest
import torch
import torch.nn.functional as F

import edgequant
from edgequant import passes
from edgequant.graph.pass_manager import Rewrite, run_passes
from edgequant.passes.decompose import functions, indexing, statistics
from edgequant.targets.arm import strides
from edgequant.targets.cortex_m import passes as cortex_m_passes
from helpers import arm_ops, window_cases
from helpers.harness import create_batches

aten = torch.ops.aten

RARE_CALLS = {
    "scaled_elu": lambda x, y: aten.elu(x, 0.5, 2.0, 3.0),
    "mask_clamp": lambda x, y: (x * 1e5).clamp(min=-1e4),
    "stateless_batch_norm": lambda x, y: F.batch_norm(x, None, None, training=True),
    "unbatched_pool": lambda x, y: F.avg_pool2d(x[0], 2),
    "expanded_reciprocal": lambda x, y: x[:, :1].exp().expand_as(y).reciprocal(),
}


def iterate_cases():
    for name, calls in (arm_ops.GROUPS | {"rare": RARE_CALLS}).items():
        yield (
            name,
            "tosa",
            arm_ops.create_group_model(calls),
            arm_ops.create_group_samples(calls)[0],
        )
    for target, cases in (
        ("ethos-u55-128", window_cases.U55_REWRITTEN),
        ("cortex-m", window_cases.CORTEX_M),
    ):
        for name, (create_model, shape) in cases.items():
            yield name, target, create_model().eval(), create_batches(shape, count=1)[0]


@pytest.fixture(scope="module")
def outcomes():
    """For each case, the names of the applied passes and the outputs before and after them."""
    torch.manual_seed(0)
    outcome_by_name = {}
    for name, target, model, inputs in iterate_cases():
        module = torch.export.export(model, inputs).module()
        applied_names = run_passes(module, passes.get_rewrites(edgequant.get_target(target)))
        outcome_by_name[name] = applied_names, model(*inputs), module(*inputs)
    return outcome_by_name


def test_float_results_are_unchanged(outcomes):
    expected = {name: outputs for name, (_, outputs, _) in outcomes.items()}
    actual = {name: outputs for name, (_, _, outputs) in outcomes.items()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("module", [functions, indexing, statistics, strides, cortex_m_passes])
def test_every_rule_is_exercised(module, outcomes):
    rule_names = {value.name for value in vars(module).values() if isinstance(value, Rewrite)}
    applied_names = {name for names, _, _ in outcomes.values() for name in names}
    workaround_names = {rule.name for rule in edgequant.get_target("cortex-m").workarounds}
    assert rule_names
    assert not rule_names - applied_names - workaround_names
