"""Checks that the float passes have not changed the model's result."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from edgequant_annotators.arguments import get_op_name

from ..data.samples import clone_sample
from ..errors import EdgequantError
from ..graph.buffers import clone_mutable_buffers, copy_graph, get_mutable_buffers
from ..graph.nodes import get_dtype, is_float
from ..graph.pass_manager import Pass, run_passes
from ..numerics.metrics import compute_sqnr
from ..numerics.output_metric import find_mask_values
from ..program.inputs import Sample
from .simulator import Simulator

# Reordered float arithmetic stays above these.
MIN_FLOAT32_SQNR = 50.0
MIN_HALF_PRECISION_SQNR = 20.0
# A near-tie may flip an index or a comparison.
MAX_MISMATCH_FRACTION = 0.02


def check_rewrites(
    original: GraphModule, rewritten: GraphModule, passes: Sequence[Pass], sample: Sample
) -> None:
    """Raise an `EdgequantError` that names the pass, if one has changed the result on `sample`.

    Args:
        original: The user's graph.
        rewritten: That graph after `passes`.
        passes: They are run again, by bisection, only if the two graphs disagree.
        sample: A calibration batch.
    """
    buffer_names = list(get_mutable_buffers(rewritten))
    expected = _run_once(original, buffer_names, sample)
    min_sqnr = MIN_HALF_PRECISION_SQNR if _uses_half_precision(original) else MIN_FLOAT32_SQNR

    def is_equivalent(module: GraphModule) -> bool:
        try:
            actual = _run_once(module, buffer_names, sample)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, IndexError:
            return False
        pairs = zip(expected, actual, strict=False)
        return len(actual) == len(expected) and all(_is_close(*pair, min_sqnr) for pair in pairs)

    if is_equivalent(rewritten):
        return
    names = run_passes(module := copy_graph(original), passes)
    if is_equivalent(module):  # the user has edited the graph since
        return
    good_count, bad_count = 0, len(names)
    while bad_count - good_count > 1:
        middle = (good_count + bad_count) // 2
        run_passes(module := copy_graph(original), passes, limit=middle)
        if is_equivalent(module):
            good_count = middle
        else:
            bad_count = middle
    name = names[bad_count - 1]
    raise EdgequantError(
        f"The pass {name!r} changed the float model's result on a calibration batch, which is a "
        f"bug in that pass. To continue without it, use "
        f"target=edgequant.get_target(...).disable_passes({name!r})."
    )


@torch.no_grad()
def _run_once(module: GraphModule, buffer_names: list[str], sample: Sample) -> list[object]:
    stored_names = {node.target for node in module.graph.find_nodes(op="get_attr")}
    if names := [name for name in buffer_names if name in stored_names]:
        module = clone_mutable_buffers(copy_graph(module), names)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Simulator(module).run(clone_sample(sample))


def _uses_half_precision(module: GraphModule) -> bool:
    return any(
        get_op_name(node.target) == "wrap_with_autocast"
        or (is_float(node) and get_dtype(node).itemsize < 4)
        for node in module.graph.nodes
    )


def _is_close(expected: object, actual: object, min_sqnr: float) -> bool:
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return type(expected) is type(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        mismatch_count = int((expected != actual).sum())
        return mismatch_count <= MAX_MISMATCH_FRACTION * expected.numel()
    if expected.isnan().any() or torch.allclose(expected, actual, rtol=1e-5, atol=1e-7):
        return True  # NaN in the float model has its own error
    if (is_masked := find_mask_values(expected)) is not None:
        if not torch.allclose(expected[is_masked], actual[is_masked], rtol=1e-2):
            return False
        expected, actual = expected[~is_masked], actual[~is_masked]
    return compute_sqnr(expected, actual) >= min_sqnr
