"""Float-to-float passes, run before annotation. None of them changes the graph's result."""

import dataclasses
from collections.abc import Iterable

from ..backend.target import Target
from ..errors import create_unknown_name_error
from ..graph.pass_manager import Pass, get_pass_metadata, get_pass_name
from .canonicalize import affine, canonical, constants, control_flow, movement, mutation, training
from .decompose import recurrent
from .qdq import get_fusions

# Inlines subgraphs and isolates in-place writes, so that every op is visible in one graph.
UNNEST = (control_flow.inline_subgraphs, mutation.isolate_mutations)

# The passes that must run before torchao folds batch norms.
BEFORE_FOLD = (*UNNEST, constants.fold_constants, affine.fold_batch_norm)

# Leaves one spelling of each op, so that annotators and later rules need to match no other.
SIMPLIFY = (
    constants.fold_constants,
    *canonical.RULES,
    *movement.RULES,
    affine.fold_affine_into_producer,
    affine.merge_factors,
)

# The start of every target's pipeline.
CANONICAL = (*BEFORE_FOLD, recurrent.unroll_recurrent_layer, *SIMPLIFY)


def get_rewrites(
    target: Target, *, qat: bool = False, keep_channel_scales: bool = False
) -> tuple[Pass, ...]:
    """Return the float pipeline of a target: the canonical passes, then `target.rewrites`.

    Args:
        target: The backend. Its disabled passes are omitted.
        qat: Whether the graph will be trained. Batch norm statistics are then frozen first, and
            `detach` is kept.
        keep_channel_scales: Whether to omit the passes that fold per-channel factors into
            layers, which would undo equalization.

    Raises:
        EdgequantError: If the target disables a pass that it does not have.
    """
    _check_disabled_names(target)
    pipeline: Iterable[Pass] = (*CANONICAL, *target.rewrites)
    if qat:
        pipeline = [item for item in pipeline if item is not canonical.drop_detach]
        pipeline = (*training.PASSES, *pipeline)
    if keep_channel_scales:
        pipeline = [item for item in pipeline if not get_pass_metadata(item).folds_channel_scales]
    return target.omit_disabled_passes(pipeline)


def _check_disabled_names(target: Target) -> None:
    fusions = get_fusions(dataclasses.replace(target, disabled_passes=frozenset()))
    all_passes = (*training.PASSES, *CANONICAL, *target.rewrites, *fusions)
    known_names = set(map(get_pass_name, all_passes))
    if unknown_names := target.disabled_passes - known_names:
        raise create_unknown_name_error("pass", min(unknown_names), known_names)
