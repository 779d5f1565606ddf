from collections import UserDict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export import Dim, export
from torch.utils.data import DataLoader, TensorDataset

from edgequant import SEQUENCE_START, EdgequantError
from edgequant.data.stream import CalibrationData
from edgequant.program.calls import Parameters
from edgequant.program.signature import Signature
from helpers.models import MaskedLinear, Net, create_images

X = create_images()
LABELS = torch.arange(8)


@pytest.fixture(scope="module")
def signature():
    return Signature(export(Net(), (X[:2],)))


def read_batches(source, signature):
    return list(CalibrationData(source).iterate_samples(signature))


@pytest.mark.parametrize(
    "create_source",
    [
        pytest.param(lambda: X, id="one tensor"),
        pytest.param(lambda: X.double().numpy(), id="float64 array"),
        pytest.param(lambda: X.numpy().astype(">f4"), id="big-endian"),
        pytest.param(lambda: X.view(4, 2, 3, 8, 8), id="stacked batches"),
        pytest.param(lambda: list(X), id="no batch axis"),
        pytest.param(lambda: ((x,) for x in X.split(3)), id="generator of other sizes"),
        pytest.param(lambda: [{"pixels": x, "labels": 0} for x in X.split(4)], id="dicts"),
        pytest.param(lambda: UserDict(pixels=X), id="one mapping"),
        pytest.param(lambda: DataLoader(TensorDataset(X, LABELS), 5), id="loader with labels"),
        pytest.param(lambda: DataLoader([({"pixels": x}, 1) for x in X], 4), id="loader of dicts"),
    ],
)
def test_every_form_gives_the_same_batches(create_source, signature):
    batches = read_batches(create_source(), signature)
    assert [x.shape for (x,) in batches] == [(2, 3, 8, 8)] * 4
    assert torch.equal(torch.cat([x for (x,) in batches]), X)


def test_files_give_the_same_batches(tmp_path, signature):
    np.savez(tmp_path / "a.npz", X.double().numpy())
    safetensors.torch.save_file({"anything": X}, tmp_path / "b.SafeTensors")
    np.save(tmp_path / "c.npy", np.asfortranarray(X.numpy()))
    np.savez(tmp_path / "d.npz", images=X.numpy(), labels=LABELS.numpy())
    for name in ("a.npz", "b.SafeTensors", "c.npy", "d.npz"):
        assert torch.equal(torch.cat([x for (x,) in read_batches(tmp_path / name, signature)]), X)


def test_a_short_last_batch_is_filled(signature):
    assert torch.equal(read_batches(X[:3], signature)[1][0], X[[2, 2]])


def test_data_are_read_lazily(signature):
    source = iter(X.split(2))
    next(CalibrationData(source).iterate_samples(signature))
    assert len(list(source)) == 3


def test_a_dynamic_batch_is_split_to_its_bound():
    program = export(Net(), (X[:2],), dynamic_shapes=({0: Dim("n", max=5)},))
    assert [len(x) for (x,) in read_batches([X, X[:1]], Signature(program))] == [5, 3, 1]
    assert [len(x) for (x,) in read_batches(X[:5], Signature(program))] == [2, 2, 1]


def test_a_loader_label_is_not_taken_for_an_optional_input():
    x, parameters = torch.randn(2, 4), Parameters.from_module(MaskedLinear())
    assert len(parameters.parse_item([x, torch.tensor([0, 1])], from_data_loader=True)[0]) == 1
    assert len(parameters.parse_item([x, torch.ones(2, 4)], from_data_loader=True)[0]) == 2


def test_several_inputs_go_by_name():
    x, mask = torch.randn(3, 4), torch.ones(3, 4)
    signature = Signature(export(MaskedLinear(), (x[:1],), {"mask": mask[:1]}))
    assert torch.equal(read_batches({"mask": mask, "x": x}, signature)[2][0], x[2:])
    with pytest.raises(EdgequantError, match=r"no input 'mask'.*'x', 'masks'"):
        read_batches({"x": x, "masks": mask}, signature)
    with pytest.raises(EdgequantError, match="different numbers of samples"):
        read_batches({"x": x, "mask": mask[:2]}, signature)


def test_stacked_and_batched_inputs_stay_paired():
    x, mask = torch.randn(3, 4), torch.arange(3.0)
    batches = read_batches(
        {"x": x, "mask": mask}, Signature(export(MaskedLinear(), (x[:1], mask[0])))
    )
    assert [(row.tolist(), float(m)) for (row,), m in batches] == list(
        zip(x.tolist(), mask.tolist(), strict=True)
    )


def test_keys_that_the_model_does_not_take_are_dropped_unless_one_is_missing():
    x, parameters = torch.randn(3, 4), Parameters.from_module(MaskedLinear())
    assert list(parameters.parse_item({"x": x, "mask": x, "token_type_ids": x})[1]) == ["x", "mask"]
    with pytest.raises(EdgequantError, match="Did you mean 'mask'"):
        parameters.parse_item({"x": x, "msk": x})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        (X[:0], "empty"),
        (None, "iterable"),
        (["a sentence"], "not a str"),
        ([X[:, :, :5]], r"shape \[8, 3, 5, 8\].*\[2, 3, 8, 8\]"),
        (X.permute(0, 2, 3, 1), "channels-last"),
        ([X[0].permute(1, 2, 0)], "channels-last"),
        (X.to(torch.uint8), "dtype torch.uint8"),
        ([X, X * torch.nan], "NaN"),
        ([X / 0], "infinity"),
        ([(X, X, X)], "has 3 values"),
        ([{"pixel": X}], "no input 'pixels'"),
    ],
)
def test_bad_data_name_the_cause(source, message, signature):
    with pytest.raises(EdgequantError, match=message):
        read_batches(source, signature)


def test_bad_files_name_the_cause(tmp_path, signature):
    np.savez(tmp_path / "objects.npz", x=np.array([{}], dtype=object))
    np.savez(tmp_path / "cut.npz", x=X.numpy())
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:500])
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    (tmp_path / "data.csv").touch()
    messages = {
        "objects.npz": "Object arrays",
        "objects.npy": "Object arrays",
        "cut.npz": "complete",
        "no.npz": "no file",
        "data.csv": "npz",
    }
    for name, message in messages.items():
        with pytest.raises(EdgequantError, match=message):
            read_batches(tmp_path / name, signature)


def test_samples_are_not_joined_across_a_sequence_start(signature):
    items = read_batches([SEQUENCE_START, X[:3], SEQUENCE_START, X[3:4], X[4:6]], signature)
    assert items.pop(2) is SEQUENCE_START
    assert torch.equal(torch.cat([x for (x,) in items]), X[[0, 1, 2, 2, 3, 4, 5, 5]])


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 4)

    def forward(self, input_ids):
        return self.embedding(input_ids.flatten())


@pytest.fixture(scope="module")
def token_signature():
    return Signature(export(Embedder(), (torch.zeros(1, 3, dtype=torch.long),)))


@pytest.mark.parametrize("dtype", ["int32", "uint16", "uint8"])
def test_token_ids_may_have_any_integer_dtype(dtype, token_signature):
    ((ids,),) = read_batches(np.array([[0, 7, 49]], dtype), token_signature)
    assert (ids.dtype, ids.tolist()) == (torch.int64, [[0, 7, 49]])


@pytest.mark.parametrize("token_id", [50, -1])
def test_a_token_id_out_of_range_is_named(token_id, token_signature):
    with pytest.raises(EdgequantError, match=f"'input_ids'.*token id {token_id},.*50 rows"):
        read_batches(np.array([[0, token_id, 1]]), token_signature)


def test_integers_that_do_not_fit_are_not_truncated():
    signature = Signature(export(Embedder(), (torch.zeros(1, 3, dtype=torch.int32),)))
    with pytest.raises(EdgequantError, match=r"dtype torch\.int64"):
        read_batches(np.array([[0, 2**32 + 1, 1]]), signature)
