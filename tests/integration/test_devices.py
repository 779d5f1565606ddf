"""A model on a GPU is converted, tuned and trained there."""

import copy

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import edgequant
from helpers.hard_cases import CASES
from helpers.harness import create_batches, measure_sqnr, run_pt2e_without_warnings
from helpers.training import create_network, prepare_for_training, train_student

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TARGETS = ["xnnpack", "tosa"]


def move_to_gpu(data):
    return [tuple(x.cuda() for x in batch) for batch in data]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_calibration_and_tuning(name, target):
    case = CASES[name]
    model, data = case.create_model(), [case.create_inputs() for _ in range(20)]
    moved = copy.deepcopy(model).cuda()
    if not case.needs_data:
        module = run_pt2e_without_warnings(moved, move_to_gpu(data[:16]), target=target)
        assert measure_sqnr(copy.deepcopy(moved), module, move_to_gpu(data[16:])) > 20
    result = edgequant.quantize(moved, move_to_gpu(data[:16]), target)
    assert all(tensor.is_cuda for tensor in result.module.state_dict().values())
    assert measure_sqnr(model, result.export().module(), data[16:]) > 20


def test_data_follow_the_model():
    model, data = create_network().eval(), create_batches((16, 3, 6, 6))
    result = edgequant.quantize(copy.deepcopy(model).cuda(), data, recipe="int4", min_sqnr=None)
    assert measure_sqnr(model, result.export().module(), data) > 15


@pytest.mark.parametrize("target", TARGETS)
def test_training(target):
    model, teacher = create_network().cuda(), create_network().eval().cuda()
    data = move_to_gpu(create_batches((16, 3, 6, 6), count=150))
    quantizer = edgequant.Quantizer(target, "a8w4", qat=True)
    train_student(prepared := prepare_for_training(quantizer, model, data[0]), teacher, data)
    module = quantizer.fuse(convert_pt2e(prepared))
    assert (
        measure_sqnr(teacher, module, data[:8]) > measure_sqnr(teacher, model.eval(), data[:8]) + 3
    )
