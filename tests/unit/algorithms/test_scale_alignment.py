import pytest

from edgequant import get_target, quantize
from edgequant.algorithms import ScaleAlignment
from helpers.harness import Net, create_batches, find_nodes, measure_backend_sqnr


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_sum_of_similar_ranges_is_exact(target):
    model = Net(lambda m, x, y: x + y)
    data = [(x, 0.8 * y - 0.5 * x) for x, y in create_batches((64, 32), (64, 32))]
    module = quantize(model, data, target, "int8", algorithms=[ScaleAlignment()]).module
    (add,) = find_nodes(module, "add")
    scale = pytest.approx(next(iter(add.users)).args[1], rel=1e-3)
    assert [addend.args[1] for addend in add.args] == [scale, scale]
    assert measure_backend_sqnr(module, module, data[:2], target) > 55


def test_aligned_sums_take_no_more_cycles_on_ethos_u():
    model, target = Net(lambda m, x, y, z: (x + y) + z), get_target("ethos-u85-256")
    data = []
    for x, y, z in create_batches(*[(1, 16, 16, 16)] * 3):
        y = 0.86 * y - 0.5 * x
        data.append((x, y, 0.86 * z - 0.5 * (x + y)))
    aligned, plain = (
        quantize(model, data, target, "int8", algorithms=x).report.program.estimate["cycles"]
        for x in ([ScaleAlignment()], [])
    )
    assert aligned <= plain
