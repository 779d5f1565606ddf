"""The loop of the mixed-precision search: propose a recipe, run a trial, check the constraints."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch.fx import GraphModule

from ..config.budget import MemoryBudget, ProgramSize
from ..config.constraints import Constraints
from ..config.recipe import Recipe
from ..evaluation.simulator import QuantizedModule
from ..numerics.metrics import to_noise_ratio
from ..pipeline.post_training import Pipeline, PreparedGraph
from ..pipeline.trial import TrialResult
from ..planning.planner import create_plan
from .assignment import PrecisionAssigner
from .candidate import Candidate, create_initial_candidate
from .cost import estimate_plan_cost
from .memory import MemoryLimiter

logger = logging.getLogger("edgequant.search")

MAX_TRIAL_COUNT = 8
# Measured noise tends to be this multiple of the prediction, and more where promotion is needed.
_TYPICAL_NOISE_RATIO, _SENSITIVE_NOISE_RATIO = 1.5, 2.0
# The cost model cannot tell costs within this ratio apart.
_COST_TOLERANCE = 1.05
# Each further trial aims lower by this factor, or the search would only approach `min_sqnr`.
_NOISE_BUDGET_DECAY = 0.75


@dataclass(frozen=True)
class TrialSummary:
    """The estimated cost and the lowest output SQNR of one trial, for the report."""

    cost: float
    sqnr: float


@dataclass(frozen=True)
class SearchResult:
    """One trial, judged against the constraints.

    Attributes:
        trial: The quantized model and its measurements.
        violation: A clause on the accuracy constraint that it violates, if any.
        trials: A summary of all trials of the search.
        excess: Sentences on the memory budget that it exceeds, and on the cause, if it does.
        budget_usage: The largest fraction of a memory bound that its program takes.
    """

    trial: TrialResult
    violation: str | None
    trials: list[TrialSummary] = field(default_factory=list)
    excess: str | None = None
    budget_usage: float = 0.0


@dataclass(frozen=True)
class BudgetCheck:
    """A memory budget, and the function that lowers a trial to measure its program."""

    budget: MemoryBudget
    lower: Callable[[SearchResult], ProgramSize]


class Search:
    """Runs trials of `pipeline` under `constraints`. `reference` is the float model."""

    def __init__(
        self,
        pipeline: Pipeline,
        reference: GraphModule,
        constraints: Constraints,
        budget_check: BudgetCheck | None = None,
    ) -> None:
        self.budget_check = budget_check
        self.limiter = MemoryLimiter(
            pipeline.target, budget_check.budget if budget_check else MemoryBudget()
        )
        self.pipeline, self.constraints, self.target = pipeline, constraints, pipeline.target
        self.summaries: list[TrialSummary] = []
        self._float_score = self._compute_score(reference)

    def follow_recipe(self, recipe: Recipe) -> SearchResult:
        """Run one trial with `recipe` as it is."""
        return self._run_trial(self.pipeline.prepare_graph(recipe))

    def find_formats(self, recipe: Recipe) -> SearchResult:
        """Return the fastest trial that satisfies the constraints, or else the most accurate one.

        The rules of `recipe` that have selectors are kept.
        """
        min_sqnr = self.constraints.min_sqnr
        allowed_noise = math.inf if min_sqnr is None else to_noise_ratio(min_sqnr)
        initial = create_initial_candidate(self.pipeline.module.graph, self.target, recipe)
        initial_graph = self.pipeline.prepare_graph(initial.recipe)
        noise_model = initial_graph.noise_model
        noise = noise_model.predict_total_noise(initial_graph.plan)
        results: dict[Candidate, SearchResult] = {}
        if noise * _TYPICAL_NOISE_RATIO <= allowed_noise:
            results[initial] = self._run_trial(initial_graph)
            if self._is_accepted(results[initial]):
                return results[initial]

        assigner = PrecisionAssigner(initial_graph.module.graph, self.target, noise_model, initial)
        budget = allowed_noise / _SENSITIVE_NOISE_RATIO
        if results:
            budget = self._correct_budget(results[initial], noise, allowed_noise)
        accepted: SearchResult | None = None
        for _ in range(2 * MAX_TRIAL_COUNT):
            pinned = self.limiter.find_pinned_names(initial_graph.plan)
            levels = assigner.assign_levels(budget, pinned)
            noise = assigner.predict_noise(levels)
            candidate = self.limiter.compress_weights(
                assigner.create_candidate(levels), initial_graph.module.graph, noise_model
            )
            if accepted and not self._is_clearly_faster(candidate, accepted):
                break
            if candidate in results:
                if noise > budget or noise == 0 or results[candidate].excess:
                    break  # no level has less noise, or no restriction saves more memory
                budget = noise / 2
                continue
            graph = (
                initial_graph
                if candidate == initial
                else self.pipeline.prepare_graph(candidate.recipe)
            )
            result = results[candidate] = self._run_trial(graph)
            if self._is_accepted(result):
                if accepted or len(results) > 1 or min_sqnr is None:
                    return result
                accepted = result  # the first guess may have accuracy to spare
            elif accepted or len(results) == MAX_TRIAL_COUNT:
                break
            budget = self._correct_budget(result, noise, allowed_noise)
        return accepted or max(results.values(), key=_get_rank)

    def _is_accepted(self, result: SearchResult) -> bool:
        min_sqnr = self.constraints.min_sqnr
        return not (result.violation or result.excess) and (
            min_sqnr is None or result.trial.evaluation.lower_bound >= min_sqnr
        )

    def _correct_budget(
        self, result: SearchResult, predicted_noise: float, allowed_noise: float
    ) -> float:
        """Return the predicted noise at which a trial like `result` would just be accepted."""
        ratio = allowed_noise / max(to_noise_ratio(result.trial.evaluation.lower_bound), 1e-30)
        if result.violation and ratio >= 1:  # only the user's metric is violated
            return predicted_noise / 2
        return predicted_noise * max(ratio * _NOISE_BUDGET_DECAY ** len(self.summaries), 0.02)

    def _is_clearly_faster(self, candidate: Candidate, result: SearchResult) -> bool:
        graph = self.pipeline.module.graph
        cost, current_cost = (
            estimate_plan_cost(create_plan(graph, self.target, recipe), self.target)
            for recipe in (candidate.recipe, result.trial.recipe)
        )
        return cost * _COST_TOLERANCE < current_cost

    def _run_trial(self, graph: PreparedGraph) -> SearchResult:
        number = len(self.summaries) + 1
        trial = self.pipeline.run_trial(
            graph, f"Quantizing, trial {number}" if number > 1 else "Quantizing"
        )
        summary = TrialSummary(
            estimate_plan_cost(trial.plan, self.target),
            min(trial.evaluation.sqnr.values(), default=math.inf),
        )
        self.summaries.append(summary)
        logger.info(
            "Trial %d: cost %.4g, SQNR %.1f dB (predicted noise ratio %.3g)",
            *(
                number,
                summary.cost,
                summary.sqnr,
                graph.noise_model.predict_total_noise(graph.plan),
            ),
        )
        return self._check_budget(SearchResult(trial, self._find_violation(trial), self.summaries))

    def _check_budget(self, result: SearchResult) -> SearchResult:
        if self.budget_check is None:
            return result
        self.pipeline.progress("Lowering", 0.0)
        size, budget = self.budget_check.lower(result), self.budget_check.budget
        logger.info("Program: %.1f KiB, RAM: %.1f KiB", size.program_kib, size.ram_kib)
        if excess := budget.find_violation(size):
            self.limiter.update_limits(result.trial.plan, size)
            excess += f". {self.limiter.describe_obstacles(result.trial.plan, size)}".rstrip()
        return replace(result, excess=excess, budget_usage=max(budget.compute_usage(size)))

    def _find_violation(self, trial: TrialResult) -> str | None:
        min_sqnr, max_drop = self.constraints.min_sqnr, self.constraints.max_drop
        if min_sqnr is not None and not trial.evaluation.min_sqnr >= min_sqnr:
            return (
                f"{trial.evaluation.describe_worst()}, {self.constraints.describe_accuracy_limit()}"
            )
        drop = self._float_score - self._compute_score(trial.module)
        if not drop <= max_drop:
            return f"the metric drops by {drop:.4g}, more than max_drop={max_drop:g}"
        return None

    @torch.no_grad()
    def _compute_score(self, module: GraphModule) -> float:
        metric = self.constraints.metric
        return float(metric(QuantizedModule.from_module(module))) if metric else 0.0


def _get_rank(result: SearchResult) -> tuple[float, bool, float]:
    """The nearest result is the one that fits, or nearly fits; then the most accurate one."""
    usage = max(result.budget_usage, 1.0)
    return -usage, result.violation is None, result.trial.evaluation.lower_bound
