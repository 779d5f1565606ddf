"""A replacement for `executorch.backends.cortex_m.quantizer.quantizer`."""

from typing import Self

import torch
from torchao.quantization.pt2e.quantizer import QuantizationConfig

from edgequant_annotators import Condition, activation
from edgequant_annotators.arguments import Op

from ..graph.nodes import is_op, source
from ..targets.cortex_m import create_target
from .base import ConfiguredQuantizer
from .configs import Config, create_specs

__all__ = ["INT8_PER_CHANNEL_CONFIG", "INT8_PER_TENSOR_CONFIG", "CortexMQuantizer"]

aten = torch.ops.aten

_RANGES = (-128, 127), (-127, 127)
INT8_PER_CHANNEL_CONFIG = QuantizationConfig(*create_specs(*_RANGES, is_per_channel=True))
INT8_PER_TENSOR_CONFIG = QuantizationConfig(*create_specs(*_RANGES, is_per_channel=False))

_HARDSWISH = activation.hardswish.where(
    Condition(
        lambda node: is_op(source(node), aten.conv2d, aten.linear) and len(source(node).users) == 1,
        "CortexMPassManager lowers hardswish only right after a layer",
    )
)


class CortexMQuantizer(ConfiguredQuantizer):
    """Quantizes for any core: the `target_config` of `CortexMPassManager` selects one.

    Args:
        per_tensor_config: The config of all ops but convolutions, which are per channel.
        use_explicit_layout: As given to `CortexMPassManager`. If false, convolutions and pools
            that are not channels-last stay float.
    """

    def __init__(self, per_tensor_config: Config = None, use_explicit_layout: bool = False) -> None:
        target = create_target("cortex-m", explicit_layout=use_explicit_layout)
        super().__init__(target.extend(target.name, [_HARDSWISH]))
        for op in (aten.conv1d, aten.conv2d, aten.conv_transpose2d):
            self.set_node_target(op, INT8_PER_CHANNEL_CONFIG)
        self.set_global(per_tensor_config or INT8_PER_TENSOR_CONFIG)

    def set_node_target(self, node_target: Op, quantization_config: Config) -> Self:
        """Set the config of each call of an op."""
        return self.set_selector_config("op", node_target, quantization_config)
