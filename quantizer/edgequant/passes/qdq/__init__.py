"""Passes for converted graphs, whichever quantizer produced them."""

from functools import partial

from edgequant_annotators.op_categories import PERMUTE_OPS, VIEW_OPS

from ...backend.target import Target
from ...graph import qdq
from ...graph.editor import infer_missing_metadata
from ...graph.pass_manager import Pass, rewrite
from ..canonicalize.canonical import drop_detach
from ..canonicalize.training import drop_dropout
from ..optimize.deduplication import duplicate_shared_constants, merge_duplicates
from . import requantization, scalars, tags


def get_fusions(target: Target) -> tuple[Pass, ...]:
    """Return the passes for a converted graph: the built-in ones around `target.fusions`.

    Args:
        target: The backend. Its disabled passes are omitted.
    """
    fusions = (
        drop_dropout,
        drop_detach,
        tags.recover_tags,
        merge_duplicates,
        rewrite(*VIEW_OPS, *PERMUTE_OPS)(partial(requantization.quantize_layout_op, target)),
        rewrite("aten.mul", "aten.div")(partial(scalars.fold_scalar, target)),
        requantization.drop_redundant_requantization,
        rewrite(qdq.QUANTIZE)(partial(requantization.merge_qdq_pairs, target)),
        merge_duplicates,
        *target.fusions,
        requantization.duplicate_dequantize_nodes,
        duplicate_shared_constants,
    )
    return (infer_missing_metadata, *target.omit_disabled_passes(fusions))
