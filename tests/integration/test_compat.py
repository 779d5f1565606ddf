import inspect
import itertools

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import arm_quantizer as upstream_arm
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as upstream_xnnpack
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from edgequant import EdgequantError
from edgequant.compat import arm, cortex_m, xnnpack
from helpers.models import Net, compute_tensor_sqnr, create_images, get_formats, run_program

aten = torch.ops.aten
X = create_images()
CONFIG = xnnpack.get_symmetric_quantization_config
TOSA = TosaSpecification.create_from_string("TOSA-1.0+INT+int16+int4")


def run_upstream_flow(quantizer, model=None, data=X):
    prepared = prepare_pt2e(torch.export.export(model or Net(), (data[:1],)).module(), quantizer)
    for x in data.split(1):
        prepared(x)
    return torch.export.export(convert_pt2e(prepared), (data[:1],))


def describe_weights(program):
    """Return each layer's largest weight code and whether it is per channel, or `None`."""
    descriptions = []
    for node in program.graph.nodes:
        if node.target in (aten.conv2d.default, aten.linear.default):
            weight = node.args[1]
            is_quantized = weight.op == "call_function"
            descriptions.append(
                (weight.args[-2], "channel" in str(weight.target)) if is_quantized else None
            )
    return descriptions


@pytest.mark.parametrize(
    ("ours", "upstream", "names"),
    [
        (xnnpack, upstream_xnnpack, ["get_symmetric_quantization_config"]),
        (arm, upstream_arm, [name for name in arm.__all__ if name != "QuantizationConfig"]),
    ],
)
def test_arguments_and_defaults_are_the_upstream_ones(ours, upstream, names):
    def list_parameters(module, name):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    for name in names:
        assert list_parameters(ours, name) == list_parameters(upstream, name)


@pytest.mark.parametrize(
    ("config", "expected", "min_sqnr"),
    [
        (CONFIG(), [(127, False)] * 3, 25),
        (
            upstream_xnnpack.get_symmetric_quantization_config(is_per_channel=True),
            [(127, True)] * 3,
            25,
        ),
        (CONFIG(is_dynamic=True), [(127, True)] * 3, 25),
        (
            CONFIG(True, False, True, weight_qmin=-8, weight_qmax=7),
            [(127, True)] * 2 + [(7, True)],
            15,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::edgequant.AccuracyWarning")  # 4-bit weights give under 20 dB.
def test_an_xnnpack_script_runs_with_one_import_changed(config, expected, min_sqnr, tmp_path):
    program = run_upstream_flow(xnnpack.XNNPACKQuantizer().set_global(config))
    assert describe_weights(program) == expected
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    lowered.to_executorch().save(str(tmp_path / "net.pte"))
    assert (
        min_sqnr
        < compute_tensor_sqnr(Net()(X[:1]), run_program(tmp_path / "net.pte", X[:1])[0])
        < 60
    )


@pytest.mark.parametrize(
    "config",
    [
        arm.get_symmetric_quantization_config(),
        upstream_arm.get_symmetric_a16w8_quantization_config(),
    ],
)
def test_an_ethos_u_script_gives_one_delegate(config):
    spec = EthosUCompileSpec("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram")
    program = run_upstream_flow(arm.EthosUQuantizer(spec).set_global(config))
    assert compute_tensor_sqnr(Net()(X[:1]), program.module()(X[:1])) > 25
    lowered = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
    targets = [str(node.target) for node in lowered.exported_program().graph.nodes]
    assert targets.count("executorch_call_delegate") == 1
    assert not any("aten" in target for target in targets)


def test_xnnpack_precedence_ignores_the_order_of_calls():
    calls = [
        ("set_global", CONFIG(weight_qmax=100)),
        ("set_operator_type", aten.conv2d.default, CONFIG(weight_qmax=101)),
        ("set_module_type", nn.Sequential, CONFIG(weight_qmax=102)),
        ("set_module_name", "body.0", CONFIG(weight_qmax=103)),
    ]
    recipes = set()
    for order in itertools.permutations(calls):
        quantizer = xnnpack.XNNPACKQuantizer()
        for name, *arguments in order:
            getattr(quantizer, name)(*arguments)
        recipes.add(quantizer.recipe)
    assert len(recipes) == 1
    assert describe_weights(run_upstream_flow(quantizer)) == [
        (101, False),
        (103, False),
        (100, False),
    ]


@pytest.mark.filterwarnings("ignore::edgequant.AccuracyWarning")  # some orders give 4-bit weights
@pytest.mark.parametrize("composable", [True, False])
@pytest.mark.parametrize("direction", [1, -1])
def test_arm_precedence_is_the_upstream_one(composable, direction):
    def create_quantizer(module):
        quantizer = module.TOSAQuantizer(TOSA, use_composable_quantizer=composable)
        config = module.get_symmetric_quantization_config
        calls = [
            ("set_global", config()),
            ("set_module_name", "stem", config(weight_qmin=-7, weight_qmax=7)),
            ("set_module_type", nn.Conv2d, config(is_per_channel=False)),
        ]
        for name, *arguments in calls[::direction]:
            getattr(quantizer, name)(*arguments)
        return quantizer

    assert describe_weights(run_upstream_flow(create_quantizer(arm))) == describe_weights(
        run_upstream_flow(create_quantizer(upstream_arm))
    )


def test_none_and_filters_leave_ops_float():
    quantizer = xnnpack.XNNPACKQuantizer()
    assert not any(get_formats(quantizer, Net(), X).values())
    quantizer.set_global(CONFIG()).set_module_name("stem", None).set_module_type(nn.LSTM, None)
    quantizer.set_filter_function(lambda node: node.target != aten.linear.default)
    assert describe_weights(run_upstream_flow(quantizer)) == [None, (127, False), None]


def test_arm_nodes_targets_and_io():
    quantizer = arm.TOSAQuantizer(TOSA).set_global(arm.get_symmetric_a16w8_quantization_config())
    quantizer.set_io(arm.get_symmetric_quantization_config())
    format_by_name = get_formats(quantizer, Net(), X[:1])
    assert [format_by_name[n].activation.bits for n in ("conv2d", "conv2d_1", "linear")] == [
        8,
        16,
        8,
    ]
    quantizer.set_node_target(aten.conv2d.default, None)
    quantizer.set_node_name("conv2d_1", arm.get_symmetric_a8w4_quantization_config(is_qat=False))
    assert describe_weights(run_upstream_flow(quantizer)) == [None, (7, True), (127, True)]


def test_qat_configs_are_recognised():
    assert xnnpack.XNNPACKQuantizer().set_global(CONFIG(is_qat=True)).qat
    for is_qat in (True, False):
        config = upstream_arm.get_symmetric_quantization_config(is_qat=is_qat)
        assert arm.TOSAQuantizer(TOSA).set_global(config).qat == is_qat


def test_assigning_a_config_attribute_acts_like_its_setter():
    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.global_config = CONFIG(weight_qmax=100)
    quantizer.operator_type_config = {aten.conv2d.default: CONFIG(weight_qmax=101)}
    quantizer.module_name_config["stem"] = CONFIG(weight_qmax=102)
    assert describe_weights(run_upstream_flow(quantizer)) == [
        (102, False),
        (101, False),
        (100, False),
    ]
    del quantizer.module_name_config["stem"]
    quantizer.operator_type_config = {}
    quantizer.module_type_config[nn.Sequential] = None
    quantizer.filter_fn = lambda node: node.target != aten.linear.default
    assert describe_weights(run_upstream_flow(quantizer)) == [(100, False), None, None]


def test_assigning_arm_attributes_rebuilds_the_recipe():
    int8, int16 = (
        arm.get_symmetric_quantization_config(),
        arm.get_symmetric_a16w8_quantization_config(),
    )
    assigned = arm.TOSAQuantizer(TOSA)
    assigned.global_config, assigned.io_config = int16, int8
    assigned.module_name_config = {"stem": None}
    expected = arm.TOSAQuantizer(TOSA).set_global(int16).set_io(int8).set_module_name("stem", None)
    assert [
        (rule.format != "float" and rule.format.activation, str(rule))
        for rule in assigned.recipe.rules
    ] == [
        (rule.format != "float" and rule.format.activation, str(rule))
        for rule in expected.recipe.rules
    ]
    assert len(assigned.recipe.rules) == 3
    with pytest.raises(AttributeError):
        assigned.compile_spec = None


def test_the_fifth_field_of_an_arm_config_is_its_label():
    specs = arm.get_symmetric_quantization_config()
    config = arm.QuantizationConfig(
        specs.input_activation, specs.output_activation, specs.weight, None, "mine"
    )
    assert config.label == "mine"
    assert not arm.TOSAQuantizer(TOSA).set_global(config).qat
    assert arm.TOSAQuantizer(TOSA).set_global(arm.get_symmetric_a8w4_quantization_config()).qat


def test_what_cannot_work_is_refused():
    with pytest.raises(EdgequantError, match="Did you mean 'stem'"):
        run_upstream_flow(xnnpack.XNNPACKQuantizer().set_module_name("stme", CONFIG()))
    with pytest.raises(EdgequantError, match=r"no static torch\.int16 activations on xnnpack"):
        xnnpack.XNNPACKQuantizer().set_global(arm.get_symmetric_a16w8_quantization_config())
    with pytest.raises(EdgequantError, match="this is a str"):
        xnnpack.XNNPACKQuantizer().set_global("int8")
    with pytest.warns(UserWarning, match="does not clamp"):
        xnnpack.XNNPACKQuantizer().set_global(CONFIG(act_qmin=-127))


@pytest.mark.parametrize("explicit", [True, False])
def test_a_cortex_m_script_gets_cmsis_kernels(explicit):
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager

    x = X if explicit else X.contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(Net().stem, nn.ReLU(), Net().body)
    program = run_upstream_flow(cortex_m.CortexMQuantizer(use_explicit_layout=explicit), model, x)
    edge = to_edge(program, compile_config=cortex_m_edge_compile_config())
    lowered = edge.transform(CortexMPassManager(use_explicit_layout=explicit)).exported_program()
    assert sum("cortex_m.quantized_conv2d" in str(n.target) for n in lowered.graph.nodes) == 2
    assert compute_tensor_sqnr(model(x[:1]), lowered.module()(x[:1])) > 25


def test_cortex_m_defaults():
    assert describe_weights(run_upstream_flow(cortex_m.CortexMQuantizer())) == [
        None,
        None,
        (127, False),
    ]
    quantizer = cortex_m.CortexMQuantizer(use_explicit_layout=True)
    quantizer.set_node_target(aten.linear.default, None)
    program = run_upstream_flow(quantizer)
    assert describe_weights(program) == [(127, True), (127, True)]
    # A float linear is decomposed, since the portable kernels have none.
    assert program.graph.find_nodes(op="call_function", target=aten.matmul.default)
