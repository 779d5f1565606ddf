import math
from pathlib import Path

import torch
from acme_npu import softsign
from torch import Tensor, nn

import edgequant
from edgequant.testing import conformance

test_conformance = conformance("acme")


class Model(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return softsign(super().forward(input))


def test_softsign_becomes_a_table_between_power_of_two_scales(tmp_path: Path) -> None:
    torch.manual_seed(0)
    result = edgequant.quantize(Model(16, 8).eval(), torch.randn(128, 16), "acme")

    ops = {node.target for node in result.module.graph.nodes}
    assert torch.ops.acme.lookup.default in ops
    assert torch.ops.acme.softsign.default not in ops
    assert [math.frexp(grid.scale)[0] for grid in result.scales.values()] == [0.5, 0.5]
    assert result.sqnr["output 0"] > 25
    assert result.save(tmp_path / "model.pte")[0].stat().st_size > 0
