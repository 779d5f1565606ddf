"""ExecuTorch's Cortex-M pass manager, adapted. Importing this module loads that backend."""

from typing import cast

import torch
from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes.cortex_m_pass import CortexMPass
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import (
    CortexMPassManager,
    FoldAndAnnotateQParamsPass,
)
from executorch.backends.cortex_m.passes.decompose_hardswish_pass import DecomposeHardswishPass
from executorch.backends.cortex_m.passes.explicit_layout_pass import (
    ValidateCortexMExplicitLayoutPass,
)
from executorch.backends.cortex_m.passes.initialize_scratch_buffers_pass import (
    InitializeScratchBuffersPass,
)
from executorch.backends.cortex_m.passes.scratch_buffer_sizes import required_cmsis_nn_buffer_sizes
from executorch.backends.cortex_m.target_config import CortexM, CortexMTargetConfig
from executorch.backends.cortex_m.utils import build_activation_lut
from executorch.backends.transforms.utils import create_constant_placeholder, get_param_tensor
from executorch.exir.dialects._ops import ops as edge_ops
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

_INSTRUCTION_SETS = (cmsis_nn.Backend.SCALAR, cmsis_nn.Backend.DSP, cmsis_nn.Backend.MVE)
_LINEAR_KERNELS = (
    edge_ops.edge.cortex_m.quantized_linear.default,
    edge_ops.edge.cortex_m.quantized_linear_per_channel.default,
)
_KERNEL_SUM_INDEX = 3


class SupportEveryCorePass(CortexMPass):  # type: ignore[misc]
    """Makes a program that was lowered for a core without MVE correct on every core.

    With MVE, a linear reads `kernel_sum = bias + input_offset * sum(weight)` and ignores `bias`.
    Without MVE it does the opposite, so each linear gets both. Each scratch buffer gets the largest
    size that any instruction set needs.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        for node in list(graph_module.graph.nodes):
            if node.target in _LINEAR_KERNELS:
                self._add_kernel_sum(node)
            _allocate_largest_scratch(node)
        graph_module.recompile()
        return PassResult(graph_module, True)

    def _add_kernel_sum(self, node: Node) -> None:
        _, weight, bias, _, input_offset, weight_offset, *_ = node.args
        kernel_sum = cmsis_nn.vector_sum_s8(
            get_param_tensor(self.exported_program, weight),
            input_offset,
            bias and get_param_tensor(self.exported_program, bias),
            weight_offset,
        )
        with node.graph.inserting_after(cast(Node, weight)):
            placeholder = create_constant_placeholder(
                self.exported_program,
                node.graph,
                f"{node.name}_kernel_sum",
                InputKind.PARAMETER,
                kernel_sum,
            )
        node.update_arg(_KERNEL_SUM_INDEX, placeholder)


class ReplaceHardswishWithTablePass(CortexMPass):  # type: ignore[misc]
    """Lowers a quantized `hardswish` to one lookup table.

    ExecuTorch's own pass takes it only right after a layer, and needs two kernels.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        nodes = graph.find_nodes(op="call_function", target=edge_ops.edge.aten.hardswish.default)
        for node in nodes:
            before, after = node.meta["input_qparams"][0], node.meta["output_qparams"][0]
            table = build_activation_lut(
                None,
                before.scale,
                before.zp,
                after.scale,
                after.zp,
                activation_fn=torch.nn.Hardswish(),
            )
            with graph.inserting_before(next(iter(graph.nodes))):
                placeholder = create_constant_placeholder(
                    self.exported_program, graph, f"{node.name}_table", InputKind.PARAMETER, table
                )
            node.target = edge_ops.edge.cortex_m.quantized_activation.default
            node.args = (node.args[0], placeholder)
        graph_module.recompile()
        return PassResult(graph_module, bool(nodes))


def _allocate_largest_scratch(node: Node) -> None:
    """A kernel's last arguments are the allocations of its scratch buffers."""
    sizes_by_instruction_set = [
        required_cmsis_nn_buffer_sizes(node, instruction_set) or []
        for instruction_set in _INSTRUCTION_SETS
    ]
    sizes = [max(options) for options in zip(*sizes_by_instruction_set, strict=True)]
    for allocation, size in zip(reversed(node.args), reversed(sizes), strict=False):
        assert isinstance(allocation, Node)
        allocation.args = (((size,), torch.uint8),)
        allocation.meta["val"] = torch.empty(size, dtype=torch.uint8, device="meta")


def create_pass_manager(core: str | None) -> CortexMPassManager:
    """Return the passes for a core such as `cortex-m4`, or for every core with `None`."""
    passes = list(CortexMPassManager.explicit_layout_pass_list)
    # It rejects any convolution or pool that stays float, which the portable kernels can run.
    passes.remove(ValidateCortexMExplicitLayoutPass)
    passes.remove(DecomposeHardswishPass)
    passes.insert(passes.index(FoldAndAnnotateQParamsPass) + 1, ReplaceHardswishWithTablePass)
    if core is None:
        passes[passes.index(InitializeScratchBuffersPass)] = SupportEveryCorePass
    config = (
        CortexMTargetConfig.from_target_string(core) if core else CortexMTargetConfig(CortexM.M0)
    )
    return CortexMPassManager(passes=passes, target_config=config, use_explicit_layout=True)
