from dataclasses import dataclass

import pytest
import torch
from torch import nn

import edgequant
from edgequant import EdgequantError
from edgequant.algorithms import Algorithm
from helpers.accuracy import create_mlp, run_batches
from helpers.harness import Net, create_batches


@dataclass(frozen=True)
class ShiftLastBias(Algorithm):
    shift: float

    def update_layer(self, layer, record):
        if layer.float_outputs[0].shape[-1] == 4:
            layer.shift_bias(torch.full((4,), self.shift))
            record.add_application()


def test_a_users_algorithm_runs():
    model, data = create_mlp(), create_batches((8, 16))
    module = edgequant.quantize(
        model, data, recipe="int8-dynamic", min_sqnr=None, algorithms=[ShiftLastBias(2.0)]
    ).module
    assert (run_batches(module, data) - run_batches(model, data)).mean() == pytest.approx(
        2, abs=0.01
    )


def test_a_skipped_algorithm_is_logged_with_the_reason(caplog):
    caplog.set_level("INFO", "edgequant.algorithms")
    edgequant.quantize(create_mlp(), create_batches((8, 16)), frozen=["0"])
    assert "GPTQ: applied 1; skipped 1: the layer is frozen" in caplog.text
    assert "ScaleAlignment: skipped" in caplog.text


def test_a_name_is_not_an_algorithm():
    with pytest.raises(EdgequantError, match=r"GPTQ\(\), not 'gptq'"):
        edgequant.quantize(create_mlp(), create_batches((8, 16)), algorithms=["gptq"])


def test_an_error_in_the_backward_pass_is_not_swallowed(monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(torch.autograd, "grad", fail)
    with pytest.raises(torch.OutOfMemoryError):
        edgequant.quantize(create_mlp(), create_batches((8, 16)))


def test_an_op_without_a_derivative_is_logged(caplog):
    model = Net(lambda m, x: torch.special.zeta(m.a(x).sigmoid() + 2, 1.0), a=nn.Linear(16, 4))
    result = edgequant.quantize(model, create_batches((8, 16)))
    assert result.sqnr["output 0"] > 20
    assert "has no gradient" in caplog.text


def test_the_global_random_state_is_unchanged():
    loader = torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=4)
    model = create_mlp()
    state = torch.get_rng_state()
    edgequant.quantize(model, loader)
    assert torch.equal(state, torch.get_rng_state())
