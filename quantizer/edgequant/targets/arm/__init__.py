"""The Arm targets: the TOSA reference model, Ethos-U NPUs and VGF."""

from functools import partial
from typing import TYPE_CHECKING

from ... import passes
from ...backend.capabilities import Capabilities
from ...backend.limits import Limits
from ...backend.target import Target
from ...errors import EdgequantError
from ...graph.pass_manager import Pass
from ...passes.decompose import attention, functions, indexing, statistics
from ...passes.optimize import deduplication, norms, pruning, windows
from ..cortex_m.support import ARM_MARKS
from . import cost, lowering, products, reductions, strides, support, workarounds
from .advice import advise_formats

if TYPE_CHECKING:
    from executorch.backends.arm.common.arm_compile_spec import ArmCompileSpec

# TOSA's smallest rescale is 2^-32, and a result must fit int32 before it is clamped.
LIMITS = Limits(
    layer_rescale=64.0,
    add_rescale=(2.0**-24, 2.0**20),
    mul_rescale=(2.0**-30, 2.0**10),
    plain_rescale=(2.0**-24, 2.0**14),
    integer_bias=True,
)
# Between additions with exactly equal scales, Arm's lowering keeps int32 values, which takes three
# times the cycles. This ratio is too close to 1 to change a result.
ALIGNED_SCALE_RATIO = 1 - 2**-13

_DESCRIPTIONS = {
    "tosa": "Arm's TOSA operator set, with its reference model",
    "vgf": "Arm GPUs with neural accelerators, through Vulkan",
    "ethos-u": "Arm's Ethos-U NPU, compiled by Vela",
}


def _get_rewrites(is_u55: bool) -> list[Pass]:
    rewrites: list[Pass] = [
        *windows.RULES,
        attention.unpack_projections,
        norms.center_residual_streams,
        *passes.SIMPLIFY,
        *pruning.RULES,
        deduplication.merge_duplicates,
        *passes.SIMPLIFY,
        attention.decompose_attention,
        attention.convert_matmul_to_bmm,
        norms.decompose_norm,
        norms.fold_norm_bias,
        norms.fold_norm_gain,
        *windows.RULES,
        *statistics.RULES,
        *functions.RULES,
        *indexing.RULES,
    ]
    if is_u55:
        rewrites += strides.RULES
    else:  # Ethos-U55 and U65 transpose slowly and cannot gather.
        rewrites += [windows.stack_input_rows, indexing.cast_indices_to_int32]
    return [*rewrites, deduplication.merge_duplicates]


def _get_ethos_u_fusions(is_u55: bool) -> list[Pass]:
    """These follow Vela's estimates, which say nothing about other compilers."""
    fusions: list[Pass] = [
        reductions.transpose_before_extremum,
        reductions.replace_sum_with_convolutions,
        products.replace_square_with_table,
        products.replace_channel_product_with_convolution,
    ]
    return fusions if is_u55 else [*fusions, products.replace_product_with_squares]


def named(name: str) -> Target:
    """The entry point of `tosa`, `vgf` and each Ethos-U configuration, such as `ethos-u85-256`."""
    return from_compile_spec(lowering.create_compile_spec(name))


def from_compile_spec(spec: ArmCompileSpec) -> Target:
    """Return the target that lowers with a compile spec of ExecuTorch's Arm backend.

    Args:
        spec: A `TosaCompileSpec`, `EthosUCompileSpec` or `VgfCompileSpec` with an integer profile.
    """
    profile, backend_name = spec.tosa_spec, lowering.get_backend_name(spec)
    if not profile.support_integer():
        raise EdgequantError(f"{profile} has no integer profile, so nothing can be quantized.")
    is_ethos_u = backend_name == "ethos-u"
    is_u55 = profile.is_U55_subset  # Ethos-U65 too.
    cost_model = cost.U55 if is_u55 else cost.U85
    formats = support.get_formats(profile, compresses_weights=is_ethos_u)
    annotators = list(support.ANNOTATORS)
    conditions = (
        support.CONDITIONS + support.ETHOS_U_CONDITIONS if is_ethos_u else support.CONDITIONS
    )
    required_passes = [workarounds.avoid_default_clamp_bound, workarounds.rescale_mistyped_table]
    if is_u55:
        annotators = support.get_u55_annotators(has_cpu_kernels=is_ethos_u)
        required_passes.append(workarounds.unfuse_clamp_from_cpu_layer)
    return Target(
        spec.target.lower() if is_ethos_u else backend_name,
        annotators,
        formats=formats,
        advise=partial(advise_formats, has_int16=profile.support_extension("int16")),
        limits=LIMITS,
        capabilities=Capabilities(
            clamps_by_range=True,
            saturates_masks=True,
            can_widen_output=support.can_widen_output_on_u55
            if is_u55
            else support.can_widen_output,
            is_interpolated=support.is_interpolated,
            aligned_scale_ratio=ALIGNED_SCALE_RATIO,
            stores_integer_state=True,
            pixel_input="uint8",
        ),
        conditions=conditions,
        rewrites=tuple(_get_rewrites(is_u55)),
        workarounds=tuple(required_passes),
        # Folding a scalar can bring a pattern back, so the workarounds run again.
        fusions=(*required_passes, *(_get_ethos_u_fusions(is_u55) if is_ethos_u else ())),
        marks=ARM_MARKS,
        lower=partial(lowering.lower_program, spec),
        lower_within_scratch=(
            partial(lowering.lower_within_scratch, spec)
            if lowering.can_limit_scratch(spec)
            else None
        ),
        runner=partial(lowering.create_runner, spec),
        estimate=partial(lowering.estimate_program, spec) if is_ethos_u else None,
        ladder=tuple(format.name for format in formats if format.weight.bits == 8),
        cost=cost_model.estimate_op_cost,
        conversion_cost=cost_model.output,
        description=_DESCRIPTIONS[backend_name],
    )
