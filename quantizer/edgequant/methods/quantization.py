"""Quantizes the methods of one program, so that they agree on what they share."""

import fnmatch
import glob
import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments

from ..algorithms import DEFAULT_ALGORITHMS, GPTQ, Algorithm
from ..algorithms.shared_weights import (
    SharedHessians,
    SharedWeightRounding,
    WeightKey,
    compute_weight_keys,
)
from ..config.recipe import SELECTORS, Recipe, Rule, SelectorIndex, index_selectors
from ..data.batches import resize_batches
from ..data.samples import SampleStore
from ..data.stream import CalibrationData, DynamicShapes
from ..errors import AccuracyWarning, EdgequantError, create_unknown_name_error
from ..export.lowering import export_module
from ..graph.provenance import get_parameter_names, get_provenance
from ..mixed_precision.optimizer import Job, get_data_free_preset
from ..pipeline import preprocessing
from ..pipeline.sample_selection import choose_indices, pool_across_ranks
from ..planning.planner import create_plan
from ..program.calls import Parameters
from ..program.signature import Signature
from ..result import Result
from .recording import RecordedCall, record_calls
from .result import MethodsResult, Port, Replay
from .state import (
    SharedBuffers,
    Step,
    create_sample_stores,
    find_shared_buffers,
    mark_buffers_mutable,
    simulate_steps,
)

_MAX_REPLAY_STEPS = 32
_MAX_HESSIAN_SAMPLES = 64

type Model = nn.Module | ExportedProgram


@dataclass(frozen=True)
class MethodJob:
    """The arguments of `quantize` that are particular to one method."""

    program: ExportedProgram
    store: SampleStore
    recipe: Recipe
    algorithms: Sequence[Algorithm] | None
    frozen: Sequence[str]


@dataclass(frozen=True)
class MethodQuantizer:
    """Quantizes several methods through the flow for one.

    Attributes:
        job: The user's settings.
        export_method: Exports `(model, example, dynamic_shapes, data)`.
        quantize_method: Quantizes one method.
        has_ranks: Whether to pool the samples of all ranks.
    """

    job: Job
    export_method: Callable[[object, object, DynamicShapes, CalibrationData], ExportedProgram]
    quantize_method: Callable[[MethodJob], Result]
    has_ranks: bool

    def quantize_methods(
        self, models: Mapping[str, Model], calibration: object, example: object, shapes: object
    ) -> MethodsResult:
        """Return the result for `models`. The other arguments are keyed by method name."""
        _check_models(models)
        examples = _check_by_method("example", example or {}, models)
        dynamic_shapes = _check_by_method("dynamic_shapes", shapes or {}, models)
        calls: list[RecordedCall] = []
        if callable(calibration):
            modules = {n: x if isinstance(x, nn.Module) else x.module() for n, x in models.items()}
            calls = record_calls(modules, calibration)
            first_calls = {call.method: call for call in reversed(calls)}
            calibration = {n: [_name_arguments(x, modules[n])] for n, x in first_calls.items()}
        sources = _check_by_method("calibration", calibration, models)
        if missing := [name for name in models if name not in sources]:
            raise EdgequantError(f"`calibration` has no data for the method {missing[0]!r}.")
        data = {name: CalibrationData(sources[name]) for name in models}
        programs = {
            name: self.export_method(x, examples.get(name), dynamic_shapes.get(name), data[name])
            for name, x in models.items()
        }
        signatures = {name: Signature(program) for name, program in programs.items()}
        shared = find_shared_buffers(programs)
        for name in filter(shared.__getitem__, models):
            module = mark_buffers_mutable(programs[name].module(), shared[name])
            programs[name] = export_module(module, signatures[name])

        graphs = {name: self._rewrite_program(program) for name, program in programs.items()}
        self._check_selectors(graphs)
        references = {name: preprocessing.create_reference(x) for name, x in graphs.items()}
        steps = [_create_step(call, signatures[call.method]) for call in calls]
        if steps:
            stores = create_sample_stores(references, shared, steps)
        elif any(shared.values()):
            raise EdgequantError(
                "The methods share a buffer, so the order of their calls matters. Give "
                "`calibration` as a function that calls them as the application does."
            )
        else:
            stores = {n: SampleStore(x.iterate_samples(signatures[n])) for n, x in data.items()}
        if self.has_ranks and not any(shared.values()):
            stores = {name: pool_across_ranks(references[name], x) for name, x in stores.items()}

        results = self._quantize_programs(programs, graphs, stores)
        replay = _create_replay(references, shared, steps) if any(shared.values()) else None
        result = MethodsResult(results, shared, _find_handovers(calls, signatures), replay)
        self._warn_about_shared_state(result)
        return result

    def _rewrite_program(self, program: ExportedProgram) -> GraphModule:
        module = preprocessing.preprocess_program(program, self.job.target, qat=False)
        return preprocessing.rewrite_graph(module, self.job.target, qat=False)

    def _check_selectors(self, graphs: Mapping[str, GraphModule]) -> None:
        """A selector has to match in one method, and not in all."""
        known: SelectorIndex = {selector: set() for selector in SELECTORS}
        for module in graphs.values():
            original = module.meta[preprocessing.SOURCE].selector_index
            for selector, names in index_selectors(module.graph).items():
                known[selector] |= names | original[selector]
        self.job.recipe.check_selectors(known | {"method": set(graphs)})

    def _quantize_programs(
        self,
        programs: Mapping[str, ExportedProgram],
        graphs: Mapping[str, GraphModule],
        stores: Mapping[str, SampleStore],
    ) -> dict[str, Result]:
        layers = _find_shared_layers(graphs)
        frozen = {name: self._list_frozen_patterns(x, layers[name]) for name, x in programs.items()}
        all_patterns = set(itertools.chain(*frozen.values()))
        if unmatched := [x for x in self.job.frozen if x not in all_patterns]:
            names = [name for program in programs.values() for name in program.state_dict]
            raise create_unknown_name_error("parameter to freeze", unmatched[0], names)
        algorithms = self._add_shared_rounding(graphs, layers, stores)

        def quantize_program(name: str, recipe: Recipe) -> Result:
            try:
                return self.quantize_method(
                    MethodJob(programs[name], stores[name], recipe, algorithms, frozen[name])
                )
            except EdgequantError as error:
                raise type(error)(f"Method {name!r}: {error}") from error

        recipes = {name: self.job.recipe.select_method(name) for name in programs}
        results = {name: quantize_program(name, recipe) for name, recipe in recipes.items()}
        if self.job.search:
            for name, rules in self._reconcile_formats(graphs, layers, results).items():
                results[name] = quantize_program(name, Recipe(*rules, *recipes[name].rules))
        return results

    def _list_frozen_patterns(
        self, program: ExportedProgram, layers: Mapping[Node, WeightKey]
    ) -> list[str]:
        """Return the user's patterns that apply to `program`, and the names of shared weights."""
        patterns = [x for x in self.job.frozen if preprocessing.has_parameter(program, x)]
        return patterns + [glob.escape(_get_weight_name(layer)) for layer in layers]

    def _add_shared_rounding(
        self,
        graphs: Mapping[str, GraphModule],
        layers: Mapping[str, Mapping[Node, WeightKey]],
        stores: Mapping[str, SampleStore],
    ) -> Sequence[Algorithm] | None:
        """Return the algorithms of each method. Without GPTQ, all round a shared weight alike."""
        job = self.job
        algorithms = DEFAULT_ALGORITHMS if job.algorithms is None else job.algorithms
        gptq = next((x for x in algorithms if isinstance(x, GPTQ)), None)
        if gptq is None or not any(layers.values()) or get_data_free_preset(job):
            return job.algorithms
        patterns = [*job.frozen, *(f"{pattern}.*" for pattern in job.frozen)]
        frozen_keys = {
            key
            for keys in layers.values()
            for node, key in keys.items()
            if any(fnmatch.fnmatchcase(_get_weight_name(node), x) for x in patterns)
        }
        hessians = SharedHessians(replace(gptq, reconstruct=False))
        for name, module in graphs.items():
            if keys := {node: key for node, key in layers[name].items() if key not in frozen_keys}:
                indices, _ = choose_indices(module, stores[name])
                step = math.ceil(len(indices) / _MAX_HESSIAN_SAMPLES)
                hessians.add_method(module, keys, stores[name], indices[::step])
        return [*algorithms, SharedWeightRounding(hessians)]

    def _reconcile_formats(
        self,
        graphs: Mapping[str, GraphModule],
        layers: Mapping[str, Mapping[Node, WeightKey]],
        results: Mapping[str, Result],
    ) -> dict[str, list[Rule]]:
        """Return rules for each method that gave a shared weight fewer bits than another."""
        uses: dict[WeightKey, list[tuple[float, str, str, Node]]] = defaultdict(list)
        for name, module in graphs.items():
            plan = create_plan(module.graph, self.job.target, results[name].recipe)
            for node, key in layers[name].items():
                config = plan[node]
                bits = config.format.weight.bits if config.format and config.annotator else math.inf
                uses[key].append((bits, config.name, name, node))
        rules: dict[str, list[Rule]] = defaultdict(list)
        changed_methods = set()
        for entries in uses.values():
            max_bits, widest_format, _, _ = max(entries, key=lambda entry: entry[0])
            for bits, format, name, node in entries:
                chosen = widest_format if bits < max_bits else format
                reason = "its weight is shared with another method"
                rules[name].append(Rule(chosen, node=get_provenance(node).name, reason=reason))
                if bits < max_bits:
                    changed_methods.add(name)
        return {name: rules[name] for name in graphs if name in changed_methods}

    def _warn_about_shared_state(self, result: MethodsResult) -> None:
        constraints = self.job.constraints
        if constraints.min_sqnr is None or constraints.max_kl is not None:
            return
        for (method, output), sqnr in result.replay_sqnr.items():
            if not sqnr >= constraints.min_sqnr:
                message = (
                    f"With the state that the quantized methods write, the SQNR of "
                    f"'{method}.{output}' is {sqnr:.1f} dB, "
                    f"below min_sqnr={constraints.min_sqnr:g}."
                )
                warnings.warn(message, AccuracyWarning, stacklevel=4)


def _check_models(models: Mapping[str, Model]) -> None:
    if not models:
        raise EdgequantError("The dict of models is empty.")
    for name, model in models.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise EdgequantError(f"A method's name must be an identifier, not {name!r}.")
        if not isinstance(model, nn.Module | ExportedProgram):
            raise EdgequantError(
                f"The method {name!r} must be an nn.Module or an ExportedProgram, "
                f"not a {type(model).__name__}."
            )


def _check_by_method(
    argument: str, value: object, models: Mapping[str, Model]
) -> Mapping[str, DynamicShapes]:
    if not isinstance(value, Mapping):
        raise EdgequantError(
            f"With several methods, `{argument}` must be a dict by method name, "
            f"not a {type(value).__name__}."
        )
    if unknown := [name for name in value if name not in models]:
        raise create_unknown_name_error("method", str(unknown[0]), models)
    return value


def _name_arguments(call: RecordedCall, model: nn.Module) -> object:
    """Return the arguments of `call` as one item of calibration data."""
    args, kwargs = call.call
    if not kwargs:
        return args
    return dict(zip(Parameters.from_module(model).keywords, args, strict=False)) | kwargs


def _create_step(call: RecordedCall, signature: Signature) -> Step:
    batches = resize_batches(signature.inputs, iter([signature.flatten_call(call.call)]), False)
    sample = next(batches, None)
    if not isinstance(sample, list) or next(batches, None) is not None:
        raise EdgequantError(
            f"The calls of the method {call.method!r} have different batch sizes. Give it "
            "`dynamic_shapes`."
        )
    return Step(call.method, sample, call.starts_sequence)


def _create_replay(
    references: Mapping[str, GraphModule], shared: SharedBuffers, steps: Sequence[Step]
) -> Replay:
    """Keep the first calls of the application, until it resets the state."""
    later_steps = itertools.takewhile(lambda x: not x.starts_sequence, steps[1:_MAX_REPLAY_STEPS])
    first_steps = [steps[0], *later_steps]
    return Replay(first_steps, list(simulate_steps(references, shared, first_steps)))


def _find_handovers(
    calls: Sequence[RecordedCall], signatures: Mapping[str, Signature]
) -> set[tuple[Port, Port]]:
    """Return each output that the application passed to a method, with the input that took it."""
    handovers = set()
    for call in filter(lambda call: call.producers, calls):
        signature = signatures[call.method]
        for spec, value in zip(signature.inputs, signature.flatten_call(call.call), strict=True):
            if spec and (producer := call.producers.get(id(value))):
                method, index = producer
                handovers.add(((method, f"output {index}"), (call.method, f"input {spec.name}")))
    return handovers


def _find_shared_layers(graphs: Mapping[str, GraphModule]) -> dict[str, dict[Node, WeightKey]]:
    """Return each method's layers whose weight, after rewriting, is also that of another method."""
    keys = {name: compute_weight_keys(module) for name, module in graphs.items()}
    counts = Counter(key for by_node in keys.values() for key in set(by_node.values()))
    return {
        name: {node: key for node, key in by_node.items() if counts[key] > 1}
        for name, by_node in keys.items()
    }


def _get_weight_name(layer: Node) -> str:
    return next(iter(get_parameter_names(get_arguments(layer)["weight"])), "")
