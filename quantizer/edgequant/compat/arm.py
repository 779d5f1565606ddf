"""A replacement for `executorch.backends.arm.quantizer`. Needs the `arm` extra."""

from dataclasses import replace
from typing import Self

from executorch.backends.arm.common.arm_compile_spec import ArmCompileSpec
from executorch.backends.arm.quantizer.quantization_config import QuantizationConfig
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

from edgequant_annotators.arguments import Op

from ..config.recipe import Rule
from ..scheme import INT16, Format
from .base import ConfiguredQuantizer, RecipeAttribute
from .configs import Config, create_specs

__all__ = [
    "EthosUQuantizer",
    "QuantizationConfig",
    "TOSAQuantizer",
    "VgfQuantizer",
    "get_symmetric_a8w4_quantization_config",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
]


def get_symmetric_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float = 2**-16,
) -> QuantizationConfig:
    """Return a config with int8 activations and symmetric weights.

    Args:
        is_per_channel: Whether a weight has a scale for each output channel.
        is_qat: Whether the model will be trained with fake quantization.
        is_dynamic: Whether activations are quantized at run time, which no Arm target supports.
        act_qmin: The smallest activation code.
        act_qmax: The largest activation code.
        weight_qmin: The smallest weight code.
        weight_qmax: The largest weight code.
        eps: Ignored. A scale has a lower bound only where the backend needs one.
    """
    specs = create_specs(
        (act_qmin, act_qmax),
        (weight_qmin, weight_qmax),
        is_per_channel=is_per_channel,
        is_qat=is_qat,
        is_dynamic=is_dynamic,
    )
    return QuantizationConfig(*specs)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float = 2**-12,
) -> QuantizationConfig:
    """As `get_symmetric_quantization_config`, with symmetric int16 activations."""
    return get_symmetric_quantization_config(
        is_per_channel, is_qat, is_dynamic, INT16.low, INT16.high, weight_qmin, weight_qmax
    )


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, is_qat: bool = True, is_dynamic: bool = False
) -> QuantizationConfig:
    """As `get_symmetric_quantization_config`, with 4-bit weights."""
    return get_symmetric_quantization_config(
        is_per_channel, is_qat, is_dynamic, weight_qmin=-7, weight_qmax=7
    )


class TOSAQuantizer(ConfiguredQuantizer):
    """Any setter overrides the global config, and a later call overrides an earlier one.

    Args:
        compile_spec_or_tosa_spec: An Arm compile spec, or a `TosaSpecification`.
        use_composable_quantizer: If false, a module's name overrides its type in any order.
    """

    io_config = RecipeAttribute[Config]()

    def __init__(
        self,
        compile_spec_or_tosa_spec: ArmCompileSpec | TosaSpecification,
        use_composable_quantizer: bool = True,
    ) -> None:
        spec = compile_spec_or_tosa_spec
        self._compile_spec = TosaCompileSpec(spec) if isinstance(spec, TosaSpecification) else spec
        super().__init__(self._compile_spec)
        self.use_composable_quantizer = use_composable_quantizer
        if not use_composable_quantizer:
            self.precedence = ("module_type", "module", "op", "node")

    @property
    def compile_spec(self) -> ArmCompileSpec:
        return self._compile_spec

    @property
    def tosa_spec(self) -> TosaSpecification:
        return self._compile_spec.tosa_spec

    def set_node_target(self, node_target: Op, quantization_config: Config) -> Self:
        """Set the config of each call of an op."""
        return self.set_selector_config("op", node_target, quantization_config)

    def set_node_name(self, node_name: str, quantization_config: Config) -> Self:
        """Set the config of the node with this name in the exported graph."""
        return self.set_selector_config("node", node_name, quantization_config)

    def set_io(self, quantization_config: Config) -> Self:
        """Give the ops at the model's inputs and outputs this config's activations."""
        self.io_config = quantization_config
        return self

    def _create_rules(self) -> list[Rule]:
        global_rule, *other_rules = super()._create_rules()
        global_format, io_format = global_rule.format, self._convert_config(self.io_config)
        if not (isinstance(io_format, Format) and isinstance(global_format, Format)):
            return [global_rule, *other_rules]
        if io_format.activation.bits == global_format.activation.bits:
            io_format = replace(global_format, activation=io_format.activation)
        return [global_rule, Rule(io_format, io="*"), *other_rules]


class EthosUQuantizer(TOSAQuantizer):
    """A `TOSAQuantizer` for an `EthosUCompileSpec`."""

    def __init__(self, compile_spec: ArmCompileSpec, use_composable_quantizer: bool = True) -> None:
        super().__init__(compile_spec, use_composable_quantizer)


class VgfQuantizer(TOSAQuantizer):
    """A `TOSAQuantizer` for a `VgfCompileSpec`."""

    def __init__(self, compile_spec: ArmCompileSpec, use_composable_quantizer: bool = True) -> None:
        super().__init__(compile_spec, use_composable_quantizer)
