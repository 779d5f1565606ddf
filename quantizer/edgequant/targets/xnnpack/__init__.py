"""XNNPACK: ExecuTorch's CPU backend."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from ... import passes
from ...backend.limits import Limits
from ...backend.target import Target
from ...config.recipe import FLOAT
from ...passes.decompose import attention, gates, products, volumes
from ...passes.optimize import deduplication, norms, pruning, windows
from ..host import get_buffer_initialization_passes, load_kernels
from . import (
    arm64,
    convolutions,
    delegation,
    depthwise,
    dynamic_shapes,
    siblings,
    support,
    workarounds,
)
from .advice import create_advice
from .cost import estimate_cost
from .weight_cache import separate_weight_cache_keys


def lower(program: ExportedProgram) -> Any:
    load_kernels()
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(
        program,
        partitioner=[XnnpackPartitioner()],
        transform_passes=configs.get_transform_passes(),
        compile_config=configs.get_xnnpack_edge_compile_config(),
    )


def runner(program: ExportedProgram) -> Callable[..., Any]:
    lowered = lower(program)
    from executorch.exir import ExecutorchBackendConfig
    from executorch.runtime import Runtime

    buffer = lowered.to_executorch(
        ExecutorchBackendConfig(passes=get_buffer_initialization_passes(program))
    ).buffer
    method = Runtime.get().load_program(buffer).load_method("forward")
    return lambda *inputs: method.execute(inputs)


XNNPACK = Target(
    "xnnpack",
    support.ANNOTATORS,
    formats=support.FORMATS,
    advise=partial(create_advice, estimate_cost, (FLOAT,)),
    ladder=("int8", "int8-dynamic", FLOAT),
    cost=estimate_cost,
    conversion_cost=20,
    limits=Limits(
        layer_rescale=256.0,
        add_rescale=(2.0**-10, 2.0**8),
        mul_rescale=(2.0**-16, 2.0**8),
    ),
    conditions=(support.has_supported_rank, support.has_supported_dtype, support.has_backed_sizes),
    rewrites=(
        *volumes.RULES,
        *products.RULES,
        *delegation.RULES,
        convolutions.convert_thin_patches_to_linear,
        convolutions.stack_strided_samples,
        convolutions.merge_small_groups,
        attention.unpack_projections,
        norms.center_residual_streams,
        *passes.SIMPLIFY,
        *pruning.RULES,
        deduplication.merge_duplicates,
        *passes.SIMPLIFY,
        depthwise.split_depthwise_kernel,
        *dynamic_shapes.RULES,
        workarounds.split_long_cat,
        workarounds.flatten_linear_input,
        attention.decompose_attention,
        attention.convert_matmul_to_bmm,
        norms.decompose_norm,
        norms.fold_norm_bias,
        norms.fold_uniform_norm_gain,
        windows.stack_input_rows,
        gates.decompose_hardsigmoid,
        gates.decompose_silu,
        deduplication.merge_duplicates,
        deduplication.group_sibling_layers,
        deduplication.duplicate_shared_constants,
    ),
    workarounds=(
        workarounds.keep_float_ops,
        workarounds.change_layout_in_float,
        workarounds.quantize_pad_output,
        workarounds.separate_static_from_dynamic,
        separate_weight_cache_keys,
    ),
    # The built-in fusions can create the patterns of the last three workarounds again.
    fusions=(
        workarounds.merge_pad_into_convolution,
        workarounds.quantize_pad_output,
        workarounds.separate_static_from_dynamic,
        separate_weight_cache_keys,
    ),
    lower=lower,
    runner=runner,
    description="CPUs, through ExecuTorch's XNNPACK delegate",
)

XNNPACK_ARM64 = replace(
    XNNPACK,
    name="xnnpack-arm64",
    formats=(*support.FORMATS, arm64.DYNAMIC_HALF_PRECISION, arm64.HALF_PRECISION),
    advise=partial(create_advice, arm64.estimate_cost, ("int8-dynamic-f16", "float16", FLOAT)),
    ladder=("int8", "int8-dynamic", "float16", FLOAT),
    cost=arm64.estimate_cost,
    conversion_cost=arm64.CONVERSION_COST,
    cast_cost=arm64.CAST_COST,
    workarounds=(workarounds.recast_dynamic_outputs, *XNNPACK.workarounds),
    fusions=(siblings.merge_sibling_linears, *XNNPACK.fusions),
    description="Armv8.2 and later CPUs, through XNNPACK, with float16",
)
