import itertools
import math
import random

import pytest

from edgequant.utils.min_cut import BinaryEnergy


@pytest.mark.parametrize("seed", range(20))
def test_the_minimum_equals_that_of_exhaustive_search(seed):
    generator, variables = random.Random(seed), range(7)
    costs = {x: generator.uniform(-1, 1) for x in variables}
    implications = {
        tuple(generator.sample(variables, 2)): generator.choice([0.2, 0.7, math.inf])
        for _ in range(9)
    }
    energy = BinaryEnergy()
    for variable, cost in costs.items():
        energy.add_cost(variable, cost)
    for pair, cost in implications.items():
        energy.add_implication(*pair, cost)

    def compute_total(selected):
        violated = (x for (a, b), x in implications.items() if a in selected and b not in selected)
        return sum(map(costs.get, selected)) + sum(violated)

    subsets = (x for size in range(8) for x in itertools.combinations(variables, size))
    assert compute_total(energy.minimize()) == pytest.approx(min(map(compute_total, subsets)))


def test_a_tie_selects_the_fewest_variables():
    energy = BinaryEnergy()
    energy.add_cost("a", -1.0)
    energy.add_cost("b", 1.0)
    energy.add_disagreement("a", "b")
    assert energy.minimize() == set()
