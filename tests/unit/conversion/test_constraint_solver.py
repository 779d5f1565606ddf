import pytest
import torch
from torch import nn

import edgequant
from edgequant.conversion.constraint_solver import solve_constraints
from edgequant.numerics.qparams import compute_qparams
from edgequant.planning.groups import Site
from helpers.accuracy import create_state
from helpers.harness import Net

LIMITS = edgequant.get_target("xnnpack").limits
X, Y = torch.randn(2, 4, 8)


def solve_with_ranges(model, example, abs_maxima):
    """Return the state and its solution. `abs_maxima` has a value for each activation group."""
    state = create_state(model, example)
    groups = [group for group in dict.fromkeys(state.groups.values()) if group.is_calibrated]
    for group, abs_max in zip(groups, abs_maxima, strict=True):
        state.qparams[group.id] = compute_qparams(-abs_max, abs_max, group.scheme)
    solution = solve_constraints(state)
    return state, solution, [solution.qparams[group.id].scale for group in groups]


def test_feasible_scales_are_kept():
    state, solution, _ = solve_with_ranges(Net(lambda m, x, y: x + y), (X, Y), [1, 2, 3])
    assert solution.qparams == state.qparams


@pytest.mark.parametrize("abs_maxima", [[1e4, 1e4, 1e-3], [1e-6, 1, 1], [1e5, 1e-5, 1]])
def test_the_scales_of_a_sum_are_increased_into_the_limits(abs_maxima):
    _, _, (*inputs, output) = solve_with_ranges(Net(lambda m, x, y: x + y), (X, Y), abs_maxima)
    assert all(LIMITS.add_rescale[0] <= scale / output < LIMITS.add_rescale[1] for scale in inputs)
    assert all(x >= 2 * y / 255 * 0.999 for x, y in zip((*inputs, output), abs_maxima, strict=True))


def test_a_shared_operand_is_requantized_for_one_consumer_only():
    model = Net(lambda m, x, y: (x + y, x.tanh()))
    state, solution, scales = solve_with_ranges(model, (X, Y), [1e-6, 1, 1, 1e-6])
    add = next(iter(state.plan))
    assert scales[0] == pytest.approx(2e-6 / 255)
    assert solution.requantized[Site(add.args[0], add)].scale / scales[2] >= LIMITS.add_rescale[0]


def test_a_weight_scale_grows_until_the_bias_fits_int32():
    layer = nn.Linear(8, 2)
    layer.weight.data[0], layer.bias.data[0] = 1e-9, 5.0
    state, solution, (input_scale, _) = solve_with_ranges(nn.Sequential(layer), (X,), [1, 6])
    ((group_id, scales),) = solution.weight_scales.items()
    assert 5.0 / (input_scale * scales[0]) < 2**31
    assert scales[1] == state.weights[group_id].scales[1]
