"""`evaluate`: a saved program against its float model, on the user's data."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text
from torch import Tensor, nn

from ..data.batches import resize_counted_batches
from ..data.file_samples import FileSamples
from ..data.samples import clone_sample
from ..data.sequences import SequenceStart
from ..data.stream import CalibrationData
from ..errors import AccuracyError, EdgequantError, get_first_line
from ..export.integer_io import FlatFunction, wrap_float_io
from ..export.runtime import RuntimeMethod
from ..graph.nodes import get_outputs, is_tensor
from ..graph.outputs import get_dynamic_axes
from ..integrations.loaded_model import LoadedModel
from ..program.inputs import Sample
from ..program.signature import Signature
from ..targets.host import create_host_runner
from ..utils.files import PathLike
from ..utils.formatting import format_sections, format_table
from ..utils.terminal import ProgressCallback, show_progress, suppress_upstream_logs
from .labels import compute_accuracy, map_class_directories, predict_class, to_class_indices
from .output_comparison import OutputComparison, OutputMetrics
from .program_file import ProgramFile
from .reference import Reference, export_reference, intersect_input_specs, load_reference
from .views import Printable

_MAX_WORST_SAMPLES = 5
# A limit for an endless generator.
_MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class SampleError:
    """One sample: its index in the data, its file or text if known, and its lowest SQNR in dB."""

    index: int
    name: str | None
    sqnr: float


@dataclass(frozen=True)
class Accuracy:
    """The top-1 accuracy of the first output, as a fraction."""

    program: float
    reference: float


@dataclass(frozen=True)
class Evaluation(Printable):
    """The result of `evaluate`.

    Attributes:
        executed: What was run, and on what.
        sample_count: The number of samples.
        outputs: Each float output's SQNR in dB, by "output N" and by the model's name for it.
        metrics: All metrics of each output, by its name.
        accuracy: The accuracy on the data's labels, or `None`.
        unused_labels: Why labels in the data gave no accuracy, or `None`.
        worst_samples: The samples with the lowest SQNR.
    """

    executed: str
    sample_count: int
    outputs: dict[str, float]
    metrics: dict[str, OutputMetrics]
    accuracy: Accuracy | None
    unused_labels: str | None
    worst_samples: tuple[SampleError, ...]

    def check_min_sqnr(self, min_sqnr: float) -> None:
        """Raise an `AccuracyError` unless every float output has an SQNR of `min_sqnr` dB."""
        if not self.outputs:
            raise EdgequantError("min_sqnr cannot be checked: the program has no float output.")
        for name, metrics in self.metrics.items():
            if metrics.sqnr is not None and not metrics.sqnr >= min_sqnr:
                raise AccuracyError(
                    f"The SQNR of {name!r} is {metrics.sqnr:.1f} dB, below min_sqnr={min_sqnr:g}."
                )

    def render_text(self) -> Text:
        summary = [("Executed", self.executed), ("Samples", str(self.sample_count))]
        if accuracy := self.accuracy:
            summary.append(("Accuracy", f"{accuracy.program:.1%}; float {accuracy.reference:.1%}"))
        elif self.unused_labels:
            summary.append(("Accuracy", f"not measured: {self.unused_labels}"))
        outputs = [("", "SQNR", "Whole tensor", "Cosine", "Top-1 agreement", "KL divergence")]
        for name, metrics in self.metrics.items():
            outputs.append(
                (
                    name,
                    _format_optional("{:.1f} dB", metrics.sqnr),
                    _format_optional("{:.1f} dB", metrics.whole_tensor_sqnr),
                    _format_optional("{:.5f}", metrics.cosine_similarity),
                    _format_optional("{:.1%}", metrics.top1_agreement),
                    _format_optional("{:.3g}", metrics.kl_divergence),
                )
            )
        worst = ((f"#{x.index}", f"{x.sqnr:.1f} dB", x.name or "") for x in self.worst_samples)
        return format_sections(
            {
                "Evaluation": format_table(summary),
                "Outputs": format_table(outputs),
                "Worst samples": format_table(worst),
            }
        )


def evaluate(
    program: PathLike,
    reference: nn.Module | Reference,
    data: object,
    *,
    min_sqnr: float | None = None,
    method: str = "forward",
    data_files: Sequence[PathLike] = (),
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Run a saved program on the ExecuTorch runtime, and compare it with its float model.

    Args:
        program: The `.pte` file. With integer inputs and outputs, its scales are applied.
        reference: The float model: a module, an `ExportedProgram`, or a source for `load_model`.
        data: The inputs, in any form that `quantize` takes. Labels in the data give the accuracy.
        min_sqnr: If an output's SQNR in dB is lower, an `AccuracyError` is raised.
        method: The program's method.
        data_files: The `.ptd` files, if they are not beside the program under their saved names.
        progress: As for `quantize`.
    """
    with suppress_upstream_logs(), show_progress(progress) as on_progress:
        file = ProgramFile.from_path(program)
        file.check_runnable(data_files)
        if isinstance(reference, nn.Module):
            stream = CalibrationData(data)
            model = export_reference(reference, file.get_method(method), stream)
        else:
            model = load_reference(reference, file.get_method(method))
            data = model.load_data(data) if isinstance(data, str | Path) else data
            stream = CalibrationData(data)
        files = data if isinstance(data, FileSamples) else None
        evaluator = _Evaluator(file, method, model)
        with file.open_data_file(data_files) as data_path:
            for sample_count in evaluator.run_samples(stream, data_path):
                on_progress("Evaluating", sample_count / len(files.names) if files else 0.0)
        evaluation = evaluator.create_evaluation(files)
    if min_sqnr is not None:
        evaluation.check_min_sqnr(min_sqnr)
    return evaluation


class _Evaluator:
    """Runs a program and its float model on the same batches, and accumulates the metrics."""

    def __init__(self, file: ProgramFile, method_name: str, model: LoadedModel) -> None:
        self._file, self._method_name, self._model = file, method_name, model
        self._method = file.get_method(method_name)
        self._signature = Signature(model.program)
        self._specs = intersect_input_specs(self._signature, self._method)
        names = self._signature.output_names
        self._output_nodes = get_outputs(model.program.graph)[-len(names) :]
        if len(self._method.model_outputs) < len(names):
            raise EdgequantError(
                f"The reference has {len(names)} outputs and the program has "
                f"{len(self._method.model_outputs)}, so the program was not made from this model."
            )
        self._comparisons = {
            index: OutputComparison(names[index], get_dynamic_axes(node))
            for index, node in enumerate(self._output_nodes)
            if is_tensor(node)
        }
        self._sample_sqnr: list[float] = []
        self._labels: list[int] = []
        self._expected_classes: list[int | None] = []
        self._actual_classes: list[int | None] = []
        self._class_count = 0

    def run_samples(self, data: CalibrationData, data_path: Path | None) -> Iterator[int]:
        """Run all of `data`, and yield the number of samples so far after each batch."""
        batches = self._collect_labels(data)
        functions = None
        for item in resize_counted_batches(self._specs, batches, data.is_whole_dataset):
            if isinstance(item, SequenceStart):
                functions = None
                continue
            if functions is None:
                method = RuntimeMethod(self._file.path, self._method_name, self._method, data_path)
                functions = (self._load_reference(), wrap_float_io(method, self._method))
            batch, row_count = item
            # A model may mutate its inputs.
            expected, actual = (function(*clone_sample(batch)) for function in functions)
            self._add_batch(expected, actual[-len(expected) :], batch, row_count)
            if len(self._sample_sqnr) > _MAX_SAMPLES:
                raise EdgequantError(f"data has more than the limit of {_MAX_SAMPLES:,} samples.")
            yield len(self._sample_sqnr)

    def create_evaluation(self, files: FileSamples[object] | None) -> Evaluation:
        """Return the result. `files` has the samples' names and class directories, if known."""
        sample_count = len(self._sample_sqnr)
        if not sample_count:
            raise EdgequantError("data is empty: pass at least one batch of real inputs.")
        names = self._signature.output_names
        metrics, sqnr_by_name = {}, {}
        for index, comparison in self._comparisons.items():
            metrics[names[index]] = comparison.compute_metrics()
            if (sqnr := metrics[names[index]].sqnr) is not None:
                sqnr_by_name[f"output {index}"] = sqnr_by_name[names[index]] = sqnr
        accuracy, unused_labels = None, None
        try:
            accuracy = self._compute_accuracy(files)
        except EdgequantError as error:
            unused_labels = str(error)
        sample_names = files.names if files and len(files.names) == sample_count else None
        worst = heapq.nsmallest(_MAX_WORST_SAMPLES, enumerate(self._sample_sqnr), lambda x: x[1])
        backends = ", ".join(sorted({x.backend for x in self._method.delegates})) or "no delegate"
        return Evaluation(
            executed=f"the method '{self._method_name}' of '{self._file.path}', on this machine's "
            f"ExecuTorch runtime with {backends}",
            sample_count=sample_count,
            outputs=sqnr_by_name,
            metrics=metrics,
            accuracy=accuracy,
            unused_labels=unused_labels,
            worst_samples=tuple(
                SampleError(index, sample_names[index] if sample_names else None, sqnr)
                for index, sqnr in worst
            ),
        )

    def _load_reference(self) -> FlatFunction:
        run_reference = create_host_runner(self._model.program.module())

        def run_checked(*inputs: object) -> list[object]:
            try:
                return list(run_reference(*inputs))
            except (AssertionError, IndexError, RuntimeError) as error:
                message = f"The reference fails on sample {len(self._sample_sqnr)} of the data"
                raise EdgequantError(f"{message}: {get_first_line(error)}") from error

        return run_checked

    def _collect_labels(self, data: CalibrationData) -> Iterator[Sample | SequenceStart]:
        for batch, labels in data.iterate_labeled_batches(self._signature):
            self._labels += to_class_indices(labels)
            yield batch

    def _add_batch(
        self, expected: Sequence[object], actual: Sequence[object], batch: Sample, row_count: int
    ) -> None:
        """Add the first `row_count` rows of a batch's outputs. Later rows are padding."""
        batch_size = next((len(x) for x in batch if isinstance(x, Tensor) and x.dim()), 1)
        row_sqnr = [math.inf] * row_count
        for index, comparison in self._comparisons.items():
            pair = self._check_output(index, expected[index], actual[index])
            if pair[0].shape[:1] != (batch_size,):
                # Without a batch axis, the output belongs to every row.
                sqnr = comparison.add_sample(*pair)
                row_sqnr = [min(sqnr, other) for other in row_sqnr]
                continue
            for row in range(row_count):
                expected_row, actual_row = (x[row : row + 1] for x in pair)
                row_sqnr[row] = min(row_sqnr[row], comparison.add_sample(expected_row, actual_row))
                if index == 0:
                    self._class_count = expected_row.numel()
                    self._expected_classes.append(predict_class(expected_row))
                    self._actual_classes.append(predict_class(actual_row))
        self._sample_sqnr += row_sqnr

    def _check_output(self, index: int, expected: object, actual: object) -> tuple[Tensor, Tensor]:
        assert isinstance(expected, Tensor)
        if not isinstance(actual, Tensor) or actual.shape != expected.shape:
            raise EdgequantError(
                f"{self._signature.output_names[index]!r} has shape {list(expected.shape)} in the "
                f"reference, but {list(getattr(actual, 'shape', []))} in the program."
            )
        # The reference may return a buffer that its next call overwrites.
        return expected.to("cpu", copy=True), actual

    def _compute_accuracy(self, files: FileSamples[object] | None) -> Accuracy | None:
        labels = self._labels
        directories = files.class_directories if files else None
        if not labels and not directories:
            return None
        sample_count = len(self._sample_sqnr)
        if len(self._expected_classes) != sample_count or None in self._expected_classes:
            raise EdgequantError("the first output is not one vector of class scores per sample")
        if directories:
            class_indices: Mapping[str, int] = self._model.class_indices
            labels = map_class_directories(directories, self._class_count, class_indices)
        if len(labels) != sample_count:
            raise EdgequantError(f"there are {len(labels)} labels for {sample_count} samples")
        return Accuracy(
            program=compute_accuracy(self._actual_classes, labels),
            reference=compute_accuracy(self._expected_classes, labels),
        )


def _format_optional(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)
