"""The Cortex-M targets: CMSIS-NN kernels, which lowering substitutes for quantized ops."""

from functools import partial

from torch.fx import Node

from ...backend.capabilities import Capabilities
from ...backend.limits import Limits
from ...backend.target import Target
from ...config.recipe import FLOAT
from ...graph.layers import count_multiply_adds
from ...graph.nodes import count_elements
from ...passes import SIMPLIFY
from ...passes.decompose import attention, functions, gates, indexing
from ...passes.optimize import deduplication, pruning, windows
from . import lowering, passes, support

# Beyond these ratios, a kernel's left shift overflows int32 or its right shift exceeds 31.
LIMITS = Limits(
    layer_rescale=64.0,
    add_rescale=(2.0**-10, 2.0**18),
    mul_rescale=(2.0**-30, 2.0**14),
    integer_bias=True,
)
# In int8 multiply-adds. These only rank ops for the search, and were not measured on a core.
ELEMENT_COST = 8
FLOAT_COST_FACTOR = 16


def estimate_op_cost(node: Node, format_name: str) -> float:
    int8_cost = count_multiply_adds(node) + count_elements(node) * ELEMENT_COST
    return int8_cost * FLOAT_COST_FACTOR if format_name == FLOAT else int8_cost


def create_target(name: str, *, explicit_layout: bool = True) -> Target:
    """Return the target of a core.

    Args:
        name: `cortex-m0` to `cortex-m85`, or `cortex-m` for a program that runs on all of them.
        explicit_layout: The layout mode of the `CortexMPassManager` that will lower the model.
            The target's own lowering uses the explicit one.
    """
    core = None if name == "cortex-m" else name
    workarounds = [passes.decompose_float_op_without_kernel]
    if explicit_layout:
        workarounds.append(passes.express_broadcast_as_channels)
    return Target(
        name,
        support.get_annotators(explicit_layout=explicit_layout),
        limits=LIMITS,
        capabilities=Capabilities(stores_integer_state=True, pixel_input="int8"),
        conditions=support.CONDITIONS,
        rewrites=(
            passes.reject_dynamic_inputs,
            attention.unpack_projections,
            *SIMPLIFY,
            *pruning.RULES,
            attention.decompose_attention,
            attention.convert_matmul_to_bmm,
            gates.decompose_hardsigmoid,
            windows.remove_divisor_override,
            *functions.ARITHMETIC_RULES,
            *indexing.WINDOW_RULES,
            *passes.REWRITES,
            deduplication.merge_duplicates,
        ),
        workarounds=tuple(workarounds),
        marks=support.ARM_MARKS,
        lower=partial(lowering.lower_program, core),
        runner=partial(lowering.create_runner, core),
        ladder=("int8", FLOAT),
        cost=estimate_op_cost,
        conversion_cost=ELEMENT_COST,
        description=f"{'One' if core else 'Every'} Arm Cortex-M core, through CMSIS-NN kernels",
    )


CORTEX_M = create_target("cortex-m")
