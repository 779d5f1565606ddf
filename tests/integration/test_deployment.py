"""`inspect`, `evaluate` and `benchmark`, on programs that are saved once."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.export import Dim

import edgequant
from edgequant import SEQUENCE_START, AccuracyError
from edgequant.cli import main
from helpers.harness import Net as FunctionNet
from helpers.models import Net, compute_tensor_sqnr, create_images, run_program

X = create_images(64)


class NamedNet(Net):
    def forward(self, pixels):
        return {"logits": super().forward(pixels)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Programs with a batch of 4: plain, with integer I/O, and with two data files."""
    directory = tmp_path_factory.mktemp("programs")
    program = torch.export.export(NamedNet(), (X[:4],))
    torch.export.save(program, directory / "net.pt2")
    result = edgequant.quantize(program, X, recipe="int8")
    result.save(directory / "net.pte")
    result.save(directory / "integer.pte", integer_io=True)
    result.save(directory / "split.pte", external=lambda name: "head" if "head" in name else "rest")
    np.savez(directory / "data.npz", pixels=X[:10].numpy())
    return directory


def lower_without_edgequant(model, example, path, **options):
    from executorch.exir import to_edge

    constants = {"get_max_seq_len": 7, "input0_scale": 0.5, "input0_zp": 3}
    program = torch.export.export(model, example, **options)
    path.write_bytes(to_edge(program, constant_methods=constants).to_executorch().buffer)
    return path


@pytest.fixture(scope="module")
def foreign_path(directory):
    model, example = FunctionNet(lambda m, x: x * m.gain + x, gain=torch.ones(3)), torch.ones(2, 3)
    shapes = (({0: Dim("rows", max=9)},),)
    path = directory / "foreign.pte"
    return lower_without_edgequant(model, (example.to(torch.int8),), path, dynamic_shapes=shapes)


def test_inspect_describes_our_programs(directory, capsys):
    assert main(["inspect", str(directory / "integer.pte"), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    method = document["methods"]["forward"]
    ((pixels,), (logits,)) = method["inputs"], method["outputs"]
    assert document["target"] == "xnnpack"
    assert document["methods"]["input0_scale"]["outputs"][0]["value"] == pixels["scale"]
    assert (pixels["name"], pixels["dtype"], pixels["shape"]) == ("pixels", "int8", [4, 3, 8, 8])
    assert pixels["scale"] == pytest.approx(float(X.max() - X.min()) / 255, rel=0.3)
    assert (logits["name"], logits["shape"]) == ("logits", [4, 10])
    assert [delegate["backend"] for delegate in method["delegates"]] == ["XnnpackBackend"]
    assert method["planned_memory_bytes"] >= 4 * 3 * 8 * 8
    sizes = document["size_bytes"]
    assert sizes["total"] == (directory / "integer.pte").stat().st_size
    assert sizes["delegate_weights"] >= 128 * 10 + 8 * 8 * 9
    assert sizes["other"] > 0
    assert "extension_flat_tensor" in str(edgequant.inspect(directory / "split.pte"))


def test_inspect_describes_a_foreign_program(foreign_path):
    inspection = edgequant.inspect(foreign_path)
    (x,) = inspection.methods["forward"].inputs
    assert (x.shape, x.is_dynamic, x.scale, x.zero_point) == ((9, 3), True, 0.5, 3)
    assert inspection.methods["forward"].operators["aten::mul.out"] == 1
    assert inspection.methods["get_max_seq_len"].outputs[0].value == 7
    assert [library.cmake for library in inspection.libraries] == ["executorch", "portable_ops_lib"]


def test_a_quantized_embedding_needs_the_quantized_kernels(tmp_path):
    model = FunctionNet(lambda m, ids: m.b(m.a(ids)), a=nn.Embedding(300, 64), b=nn.Linear(64, 8))
    result = edgequant.quantize(model, torch.randint(300, (32, 5)), recipe="int8-dynamic")
    (path,) = result.save(tmp_path / "embedding.pte")
    libraries = edgequant.inspect(path).libraries
    assert ("quantized_ops_lib", "kernels_quantized") in [(x.cmake, x.ios) for x in libraries]
    assert result.report.program.libraries == libraries


@pytest.mark.parametrize("name", ["net.pte", "integer.pte", "split.pte"])
def test_evaluate_measures_the_saved_program(name, directory):
    expected = Net()(X[:12]).detach()
    actual = torch.cat([run_program(directory / "net.pte", x)[0] for x in X[:12].split(4)])
    expected, actual = expected[:10], actual[:10]
    labels = torch.cat([expected.argmax(1)[:7], expected.argmin(1)[7:]])
    data = {"pixels": X[:10], "labels": labels}
    evaluation = edgequant.evaluate(directory / name, NamedNet(), data)

    metrics = evaluation.metrics["logits"]
    assert evaluation.sample_count == 10
    assert metrics.whole_tensor_sqnr == pytest.approx(
        compute_tensor_sqnr(expected, actual), abs=0.1
    )
    assert evaluation.outputs == {"output 0": metrics.sqnr, "logits": metrics.sqnr}
    assert 20 < metrics.sqnr < metrics.whole_tensor_sqnr
    cosine = torch.cosine_similarity(expected, actual).mean()
    assert 1 - metrics.cosine_similarity == pytest.approx(1 - float(cosine), rel=0.05)
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x.double()) for x in (expected, actual))
    )
    assert metrics.kl_divergence == pytest.approx(float(divergence.mean()), rel=0.05)
    assert metrics.top1_agreement == (expected.argmax(1) == actual.argmax(1)).double().mean()
    assert evaluation.accuracy.reference == 0.7
    assert evaluation.accuracy.program == (actual.argmax(1) == labels).double().mean()


def test_evaluate_finds_the_worst_sample_and_enforces_min_sqnr(directory, capsys, monkeypatch):
    data = X[:10].clone()
    data[6] *= 20
    evaluation = edgequant.evaluate(directory / "net.pte", directory / "net.pt2", data)
    assert evaluation.worst_samples[0].index == 6
    with pytest.raises(AccuracyError, match=r"'logits'.*below min_sqnr=20"):
        evaluation.check_min_sqnr(20)

    monkeypatch.chdir(directory)
    line = "evaluate net.pte --reference net.pt2 --data data.npz --json --min-sqnr"
    assert main([*line.split(), "20"]) == 0
    assert "XnnpackBackend" in json.loads(capsys.readouterr().out)["executed"]
    assert main([*line.split(), "90"]) == 1
    assert json.loads(capsys.readouterr().out)["outputs"]["logits"] < 90


def test_class_subdirectories_are_labels(directory, tmp_path):
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 3), np.uint8)
        prediction = int(Net()(torch.tensor(pixels).permute(2, 0, 1)[None] / 255).argmax())
        label = prediction if index < 3 else (prediction + 1) % 10
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(label) / f"{index}.png")
    images = edgequant.images(tmp_path, 8, [0] * 3, [1] * 3)
    evaluation = edgequant.evaluate(directory / "net.pte", directory / "net.pt2", images)
    assert evaluation.accuracy.reference == 0.5
    assert (tmp_path / evaluation.worst_samples[0].name).is_file()


def test_evaluate_resets_state_at_a_sequence_start(tmp_path):
    from executorch.exir import ExecutorchBackendConfig, to_edge
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    def create_accumulator(gain):
        return FunctionNet(lambda m, x: m.total.add_(gain * x) + 1, total=torch.zeros(1, 1))

    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    edge = to_edge(torch.export.export(create_accumulator(1.1), (torch.ones(1, 1),)))
    (path := tmp_path / "state.pte").write_bytes(edge.to_executorch(config).buffer)
    step, model = torch.ones(1, 1), create_accumulator(1.0)
    evaluation = edgequant.evaluate(path, model, [step, step, SEQUENCE_START, step])
    sqnr = {sample.index: sample.sqnr for sample in evaluation.worst_samples}
    assert sqnr[0] == sqnr[2] > sqnr[1]
    assert model.total == 0


def test_nested_inputs_and_outputs_that_are_not_float_keep_their_positions(tmp_path):
    def classify_inputs(model, inputs, gain):
        scores = model.layer(inputs["x"]) * gain
        return {"loss": None, "class": scores.argmax(1), "scores": scores}

    model = FunctionNet(classify_inputs, layer=nn.Linear(32, 4))
    data = [({"x": x}, 3) for x in torch.randn(32, 2, 32)]
    result = edgequant.quantize(model, data, recipe="int8")
    (path,) = result.save(tmp_path / "nested.pte")
    evaluation = edgequant.evaluate(path, model, data)
    assert evaluation.outputs.keys() == {"output 2", "scores"}
    assert evaluation.outputs["scores"] == pytest.approx(result.sqnr["scores"], abs=3)
    assert evaluation.metrics["class"].top1_agreement > 0.9
    assert "output 2" in result.scales


def test_benchmark_compares_programs(directory, foreign_path, capsys):
    paths = [str(directory / "split.pte"), str(foreign_path)]
    options = ["--threads", "2", "--runs", "20", "--shape", "input 0=4x3", "--json"]
    assert main(["benchmark", *paths, *options]) == 0
    document = json.loads(capsys.readouterr().out)
    split, foreign = document["programs"]
    assert (document["threads"], split["runs"], foreign["method"]) == (2, 20, "forward")
    assert foreign["input_shapes"] == {"input 0": [4, 3]}
    files = ("split.pte", "head.ptd", "rest.ptd")
    assert split["size_bytes"] == sum((directory / name).stat().st_size for name in files)
    assert (
        0 < split["latency_ms"]["min"] <= split["latency_ms"]["p50"] <= split["latency_ms"]["p99"]
    )
    assert min(split["load_ms"], split["peak_memory_bytes"]) > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect net.pt2", "not an ExecuTorch program"),
        ("inspect head.ptd", "not an ExecuTorch program"),
        ("inspect short.pte", "Cannot read 'short.pte' as a complete"),
        ("inspect truncated.pte", "truncated"),
        ("benchmark missing.pte", "no file 'missing.pte'"),
        ("benchmark split.pte", "'rest.ptd', which is missing"),
        ("benchmark split.pte --ptd head.ptd --ptd short.ptd", "short.ptd': the file is truncated"),
        ("benchmark net.pte --shape pixels=1x3x8x8", "takes only the shape [4, 3, 8, 8]"),
        ("benchmark net.pte --method foward", "Did you mean 'forward'"),
        ("benchmark device.pte", "cannot run 'device.pte'"),
        ("evaluate device.pte --reference net.pt2 --data data.npz", "lacks VendorsBackend"),
        (
            "evaluate split.pte --ptd head.ptd --reference net.pt2 --data data.npz",
            "needs a .ptd file",
        ),
        ("evaluate net.pte --reference net.pt2 --data wrong.npy", "has shape [10, 3, 5, 8]"),
        ("evaluate foreign.pte --reference net.pt2 --data data.npz", "int8[9, 3] in the program"),
    ],
)
@pytest.mark.usefixtures("foreign_path")
def test_bad_input_gets_one_line(line, message, directory, tmp_path, monkeypatch, capfd):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    content = (tmp_path / "net.pte").read_bytes()
    (tmp_path / "short.pte").write_bytes(content[:100])
    (tmp_path / "truncated.pte").write_bytes(content[:-20])
    (tmp_path / "device.pte").write_bytes(content.replace(b"XnnpackBackend", b"VendorsBackend"))
    (tmp_path / "short.ptd").write_bytes((tmp_path / "rest.ptd").read_bytes()[:-20])
    (tmp_path / "rest.ptd").unlink()
    np.save("wrong.npy", X[:10, :, :5].numpy())
    assert main(line.split()) == 1
    (error,) = capfd.readouterr().err.splitlines()
    assert message in error
