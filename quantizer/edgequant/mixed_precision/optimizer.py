"""Quantizes a rewritten float graph with calibration data, for `quantize` and the PT2E flow."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import GraphModule

from ..algorithms import DEFAULT_ALGORITHMS, Algorithm
from ..backend.target import Target
from ..config.constraints import Constraints
from ..config.recipe import Recipe
from ..data.samples import SampleStore
from ..errors import AccuracyError, AccuracyWarning, EdgequantError
from ..evaluation.evaluator import Evaluator
from ..evaluation.logit_evaluator import LogitEvaluator, find_logit_output
from ..pipeline.post_training import Freezing, Pipeline
from ..pipeline.sample_selection import CalibrationSplit, split_samples
from ..utils.terminal import ProgressCallback
from .search import BudgetCheck, Search, SearchResult

# A search needs this many samples, counted along the first axis of the batches.
MIN_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class Job:
    """Everything but the graph and the data that determines a post-training result.

    Attributes:
        target: The backend.
        recipe: The user's rules.
        constraints: What the result must satisfy.
        search: Whether to search for formats, or only to follow `recipe`.
        algorithms: Those to run, or `None` for the defaults.
        frozen: Globs of the parameters that the algorithms must not change.
        budget_check: The memory budget, if there is one.
    """

    target: Target
    recipe: Recipe
    constraints: Constraints = field(default_factory=Constraints)
    search: bool = False
    algorithms: Sequence[Algorithm] | None = None
    frozen: Sequence[str] = ()
    budget_check: BudgetCheck | None = None


def optimize_graph(
    module: GraphModule,
    reference: GraphModule,
    store: SampleStore,
    job: Job,
    progress: ProgressCallback,
) -> tuple[SearchResult, CalibrationSplit]:
    """Return the best result, whether or not it satisfies the constraints, and the data's split.

    Args:
        module: The rewritten float graph, which is not changed.
        reference: The float model to compare with.
        store: The calibration data.
        job: The settings.
        progress: Is told each stage, and the fraction of it that is done.
    """
    split = split_samples(
        module,
        reference,
        store,
        job.target,
        lambda fraction: progress("Scanning the data", fraction),
    )
    evaluator: Evaluator | LogitEvaluator
    if job.constraints.max_kl is None:
        evaluator = Evaluator(reference, split.validation_sets)
    elif logits := find_logit_output(reference.graph):
        evaluator = LogitEvaluator(reference, split.validation_sets[0], logits)
    else:
        raise EdgequantError("max_kl needs a model that returns logits for its input's vocabulary.")
    algorithms = DEFAULT_ALGORITHMS if job.algorithms is None else job.algorithms
    freezing = _get_freezing(job, split)
    pipeline = Pipeline(
        module, job.target, split.fit_samples, evaluator, algorithms, freezing, progress
    )
    search = Search(pipeline, reference, job.constraints, job.budget_check)
    return (search.find_formats if job.search else search.follow_recipe)(job.recipe), split


def _get_freezing(job: Job, split: CalibrationSplit) -> Freezing:
    if split.is_overlapping:
        return Freezing(["*"], "there is only one calibration batch")
    if name := get_data_free_preset(job):
        return Freezing(["*"], f"the preset {name} keeps the weights independent of the data")
    return Freezing([*job.frozen, *(f"{pattern}.*" for pattern in job.frozen)])


def get_data_free_preset(job: Job) -> str | None:
    """Return the preset that is the whole recipe, if it keeps the weights independent of data."""
    if job.algorithms is not None or job.search:
        return None
    names = (name for name, preset in job.target.presets.items() if preset.data_free)
    return next((name for name in names if job.recipe == Recipe(name)), None)


def check_sample_count(store: SampleStore) -> None:
    """Raise an `EdgequantError` if `store` has too few distinct samples to judge a search on."""
    distinct_samples: set[tuple[bytes, ...]] = set()
    for index in range(len(store)):
        tensors = [x for x in store[index] if isinstance(x, Tensor)]
        distinct_samples.update(_list_rows(tensors))
        if len(distinct_samples) >= MIN_SAMPLE_COUNT:
            return
    raise EdgequantError(
        f"The calibration data have {len(distinct_samples)} distinct samples, too few to judge the "
        f"result on: the search needs at least {MIN_SAMPLE_COUNT}. Give 16 or more batches of real "
        "inputs, or set min_sqnr to None."
    )


def _list_rows(tensors: Sequence[Tensor]) -> list[tuple[bytes, ...]]:
    """Return the content of each sample of a batch. Inputs without a batch axis belong to all."""
    batch_size = next((len(x) for x in tensors if x.dim()), 1)
    return [
        tuple(_to_bytes(x[index] if x.shape[:1] == (batch_size,) else x) for x in tensors)
        for index in range(min(batch_size, 16 * MIN_SAMPLE_COUNT))
    ]


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().double().numpy().tobytes()


def report_accuracy(result: SearchResult, split: CalibrationSplit, job: Job) -> None:
    """Raise or warn if `result` violates the constraints, or was not measured reliably."""
    trial, min_sqnr = result.trial, job.constraints.min_sqnr
    failure = (
        f"Mixed-precision search failed for target={job.target.name!r} after "
        f"{len(result.trials)} trials"
    )
    if result.excess:
        start = f"{failure}: at best," if job.search else "With this recipe and no search,"
        accuracy = f"Its SQNR is {trial.evaluation.min_sqnr:.1f} dB."
        raise AccuracyError(f"{start} {result.excess} {accuracy}")
    if result.violation and job.search:
        scope = " within the memory budget" if job.budget_check else ""
        raise AccuracyError(
            f"{failure}: at best{scope}, {result.violation}. "
            f"{trial.describe_error_sources()} Relax the constraint or add calibration samples."
        )
    if result.violation:
        message = f"With this recipe, {result.violation}. {trial.describe_error_sources()}"
    elif split.is_overlapping:
        message = (
            "The calibration data are one batch, or copies of one, so the SQNR is measured on the "
            "data that set the ranges. Give 16 or more different batches of real inputs."
        )
    elif job.search and min_sqnr is not None and trial.evaluation.lower_bound < min_sqnr:
        message = (
            f"No trial exceeds min_sqnr={min_sqnr:g} by more than the sampling noise: "
            f"{trial.evaluation.describe_worst()}. Add calibration samples to confirm it."
        )
    else:
        return
    warnings.warn(message, AccuracyWarning, stacklevel=3)
