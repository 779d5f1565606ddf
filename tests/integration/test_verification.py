"""`save` runs the program before it writes it."""

import pytest
import torch
from torch.export import Dim

import edgequant
from helpers.accuracy import create_mlp
from helpers.harness import create_batches

XNNPACK = edgequant.get_target("xnnpack")


def damage_program(transform):
    """Return a target whose lowering applies `transform` to the model's output."""

    def lower(program):
        class Damaged(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = program.module()

            def forward(self, x):
                return transform(self.inner(x))

        shapes = ({0: Dim("batch", max=64)},)
        return XNNPACK.lower(
            torch.export.export(Damaged(), (torch.zeros(8, 16),), dynamic_shapes=shapes)
        )

    return XNNPACK.extend("damaged", lower=lower)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda y: y * 0.8, r"held-out samples, 'output 0' .* SQNR of \d"),
        (lambda y: y / (y - y), "SQNR of -inf"),
        (lambda y: y[:, 1:], "has the shape"),
        (lambda y: y * (torch.ones_like(y).sum() < 100), "greatest dynamic sizes"),
    ],
)
def test_a_program_that_is_worse_than_reported_is_not_written(transform, message, tmp_path):
    shapes = ({0: Dim("batch", max=64)},)
    result = edgequant.quantize(
        create_mlp(), create_batches((8, 16)), damage_program(transform), dynamic_shapes=shapes
    )
    with pytest.raises(edgequant.EdgequantError, match=f"{message}.*verify=False"):
        result.save(tmp_path / "model.pte")
    assert not list(tmp_path.iterdir())
    assert result.save(tmp_path / "model.pte", verify=False)[0].exists()
