import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import edgequant
from helpers.accuracy import create_mlp, run_batches
from helpers.harness import (
    ONE_DELEGATE,
    create_batches,
    list_lowered_ops,
    measure_backend_sqnr,
    measure_sqnr,
    run_pt2e,
)
from helpers.training import create_network, prepare_for_training, train_student


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_what_was_trained_is_what_runs(target):
    model, data = create_network(), create_batches((16, 3, 6, 6), count=150)
    before, teacher = copy.deepcopy(model.state_dict()), create_network().eval()
    quantizer = edgequant.Quantizer(target, "a8w4", qat=True)
    prepared = prepare_for_training(quantizer, model, data[0])
    train_student(prepared, teacher, data)
    prepared = move_exported_model_to_eval(prepared.apply(disable_observer))
    module = quantizer.fuse(convert_pt2e(copy.deepcopy(prepared)))
    assert measure_backend_sqnr(prepared, module, data[:2], target) > 30
    assert (
        measure_sqnr(teacher, module, data[:8]) > measure_sqnr(teacher, model.eval(), data[:8]) + 3
    )
    torch.testing.assert_close(model.state_dict(), before)
    if target == "xnnpack":
        assert list_lowered_ops(module, data[0]) == ONE_DELEGATE


def test_reading_the_qparams_does_not_change_training():
    model, data = create_mlp(), [(10 * x,) for (x,) in create_batches((64, 16), count=8)]
    prepared = prepare_for_training(edgequant.Quantizer(qat=True), model, data[0])
    prepared(data[0][0] / 10)
    scales = [
        x.calculate_qparams()[0] for x in prepared.children() if hasattr(x, "calculate_qparams")
    ]
    assert min(scales) > 0
    run_batches(prepared, data)
    assert measure_sqnr(model, convert_pt2e(prepared), data) > 30


def test_a_batch_size_of_one_does_not_clip():
    model, data = nn.Sequential(nn.Linear(2, 1)), create_batches((1, 2), count=200)
    run_batches(
        prepared := prepare_for_training(edgequant.Quantizer(qat=True), model, data[0]), data
    )
    assert measure_sqnr(model, convert_pt2e(prepared), data) > 30


def test_ranks_end_with_the_same_model():
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *launch, __file__], check=True, env=os.environ | paths)


def run_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, probe = create_network().eval(), create_batches((16, 3, 6, 6))
    torch.manual_seed(1 + dist.get_rank())
    shard = [(x * (1 + 3 * dist.get_rank()),) for (x,) in create_batches((16, 3, 6, 6))]
    quantizer = edgequant.Quantizer("xnnpack", qat=True)
    prepared = prepare_for_training(quantizer, model, shard[0])
    train_student(nn.parallel.DistributedDataParallel(prepared), model, shard)
    converted = run_pt2e(model, shard)
    for module in (converted, edgequant.quantize(model, shard).module, convert_pt2e(prepared)):
        results = [None, None]
        dist.all_gather_object(results, module(*probe[0]).detach())
        assert torch.equal(*results)
    assert measure_sqnr(model, converted, [(x * 4,) for (x,) in probe]) > 25
    if dist.get_rank() == 0:
        os.environ["EDGEQUANT_DISTRIBUTED_TIMEOUT"] = "0.2"
        for flow in (edgequant.quantize, run_pt2e):
            with pytest.raises(edgequant.EdgequantError, match="distributed=False"):
                flow(model, shard)
        assert edgequant.quantize(model, shard, distributed=False).sqnr["output 0"] > 20
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank()
