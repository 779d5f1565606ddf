"""A replacement for `executorch.backends.xnnpack.quantizer.xnnpack_quantizer`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from torch.fx import Node
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from edgequant_annotators.arguments import Op

from ..config.recipe import FLOAT, Rule
from ..scheme import INT8, Format
from .base import ConfiguredQuantizer, RecipeAttribute, SelectorAttribute
from .configs import Config, create_specs

__all__ = ["QuantizationConfig", "XNNPACKQuantizer", "get_symmetric_quantization_config"]


def get_symmetric_quantization_config(
    is_per_channel: bool = False,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
) -> QuantizationConfig:
    """Return a config with int8 activations and symmetric weights.

    Args:
        is_per_channel: Whether a weight has a scale for each output channel.
        is_qat: Whether the model will be trained with fake quantization.
        is_dynamic: Whether activations are quantized at run time.
        act_qmin: The smallest activation code. XNNPACK supports only -128.
        act_qmax: The largest activation code. XNNPACK supports only 127.
        weight_qmin: The smallest weight code.
        weight_qmax: The largest weight code.
    """
    specs = create_specs(
        (act_qmin, act_qmax),
        (weight_qmin, weight_qmax),
        is_per_channel=is_per_channel,
        is_qat=is_qat,
        is_dynamic=is_dynamic,
    )
    return QuantizationConfig(*specs, is_qat)


class XNNPACKQuantizer(ConfiguredQuantizer):
    """A module's name overrides its type, which overrides the op and the global config."""

    precedence = ("op", "module_type", "module")

    operator_type_config = SelectorAttribute("op")
    filter_fn = RecipeAttribute[Callable[[Node], bool]]()

    def __init__(self) -> None:
        super().__init__("xnnpack")

    def set_operator_type(self, operator_type: Op, quantization_config: Config) -> Self:
        """Set the config of each call of an op."""
        return self.set_selector_config("op", operator_type, quantization_config)

    def set_filter_function(self, filter_fn: Callable[[Node], bool]) -> Self:
        """Quantize only the nodes for which `filter_fn` is true."""
        self.filter_fn = filter_fn
        return self

    def _create_rules(self) -> list[Rule]:
        rules = super()._create_rules()
        if (is_selected := self.filter_fn) is not None:
            rules.append(Rule(FLOAT, where=lambda node: not is_selected(node)))
        return rules

    def _convert_config(self, config: Config) -> Format | str:
        format = super()._convert_config(config)
        if isinstance(format, str):
            return format
        if (format.activation.low, format.activation.high) != (INT8.low, INT8.high):
            warnings.warn(
                "XNNPACK does not clamp activations to a narrower range than int8's, "
                "so edgequant uses -128 to 127.",
                stacklevel=2,
            )
        return replace(format, activation=replace(format.activation, low=INT8.low, high=INT8.high))
