"""Mutable buffers that several methods share."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from edgequant_annotators.arguments import get_stored_tensor

from ..data.samples import SampleStore, clone_sample, count_bytes
from ..data.sequences import SEQUENCE_START, SequenceStart
from ..errors import EdgequantError
from ..evaluation.simulator import Simulator
from ..graph.buffers import (
    copy_graph,
    get_mutable_buffers,
    preserve_buffers,
    restore_buffers,
    snapshot_buffers,
)
from ..graph.editor import Editor, drop_unused_tensors
from ..graph.pass_manager import run_passes
from ..passes import UNNEST
from ..program.inputs import Sample

_MAX_SNAPSHOT_BYTES = 2**32

# For each method, the program-wide name of each shared buffer, by its path in that method.
type SharedBuffers = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Step:
    """One call of the application: a method, its flat inputs, and whether the state is reset."""

    method: str
    sample: Sample
    starts_sequence: bool


def find_shared_buffers(programs: Mapping[str, ExportedProgram]) -> SharedBuffers:
    """Return the tensors that one method writes to and another one uses."""
    uses: dict[int, dict[str, str]] = defaultdict(dict)
    written_addresses = set()
    for method, program in programs.items():
        module = program.module()
        run_passes(marked := copy_graph(module), UNNEST)
        written_paths = get_mutable_buffers(marked)
        for node in module.graph.find_nodes(op="get_attr"):
            if node.users and (tensor := get_stored_tensor(node)) is not None:
                uses[tensor.data_ptr()][method] = str(node.target)
                if node.target in written_paths:
                    written_addresses.add(tensor.data_ptr())
    shared: dict[str, dict[str, str]] = {method: {} for method in programs}
    groups = (x for address, x in uses.items() if address in written_addresses and len(x) > 1)
    for index, paths in enumerate(groups):
        for method, path in paths.items():
            shared[method][path] = f"shared_state_{index}"
    return shared


def mark_buffers_mutable(module: GraphModule, paths: Mapping[str, str]) -> GraphModule:
    """Add a write to each buffer that `module` only reads, or it would be taken for a constant."""
    if paths:
        run_passes(marked := copy_graph(module), UNNEST)
        read_only = paths.keys() - get_mutable_buffers(marked).keys()
        for node in module.graph.find_nodes(op="get_attr"):
            if node.target in read_only and node.users:
                editor = Editor(module.graph.output_node(), like=min(node.users))
                editor(
                    torch.ops.aten.copy_.default, node, editor(torch.ops.aten.clone.default, node)
                )
        module.recompile()
    return module


def rename_mutable_buffers(module: GraphModule, method: str, shared: Mapping[str, str]) -> None:
    """Give each mutable buffer its program-wide name, since ExecuTorch merges equal names."""
    for index, (path, value) in enumerate(get_mutable_buffers(module).items()):
        name = shared.get(path, f"{method}_private_state_{index}")
        module.register_buffer(name, value)
        for node in module.graph.find_nodes(op="get_attr"):
            if node.target == path:
                node.target = name
    drop_unused_tensors(module)
    module.recompile()


@torch.no_grad()
def simulate_steps(
    modules: Mapping[str, GraphModule],
    shared: SharedBuffers,
    steps: Sequence[Step],
    before_step: Callable[[Step, bool], object] = lambda step, is_changed: None,
) -> Iterator[Sample]:
    """Yield the flat outputs of each step, with the shared buffers kept equal in all `modules`.

    `before_step` is also told whether anything but the step's own method has changed its state.
    """
    simulators = {name: Simulator(module) for name, module in modules.items()}
    values: dict[str, Tensor] = {}
    with ExitStack() as stack:
        initial = {name: stack.enter_context(preserve_buffers(x)) for name, x in modules.items()}
        reset_methods = set(modules)
        for step in steps:
            if step.starts_sequence:
                values, reset_methods = {}, set(modules)
            module, names = modules[step.method], shared[step.method]
            if is_changed := step.method in reset_methods:
                restore_buffers(module, initial[step.method])
                reset_methods.remove(step.method)
            buffers = {names[p]: x for p, x in get_mutable_buffers(module).items() if p in names}
            for name, buffer in buffers.items():
                if name in values and not torch.equal(buffer, values[name]):
                    buffer.copy_(values[name])
                    is_changed = True
            before_step(step, is_changed)
            outputs = clone_sample(simulators[step.method].run(clone_sample(step.sample)))
            values |= buffers
            yield outputs


def create_sample_stores(
    references: Mapping[str, GraphModule], shared: SharedBuffers, steps: Sequence[Step]
) -> dict[str, SampleStore]:
    """Return each method's samples, in sequences that start from the state that others left."""
    items: dict[str, list[Sample | SequenceStart]] = {name: [] for name in references}
    states: dict[str, dict[int, dict[str, Tensor]]] = {name: {} for name in references}
    counts, snapshot_bytes = dict.fromkeys(references, 0), 0

    def add_step(step: Step, is_changed: bool) -> None:
        nonlocal snapshot_bytes
        if is_changed:
            items[step.method].append(SEQUENCE_START)
        if is_changed and shared[step.method]:
            snapshot = snapshot_buffers(references[step.method])
            states[step.method][counts[step.method]] = snapshot
            snapshot_bytes += count_bytes(snapshot.values())
        if snapshot_bytes > _MAX_SNAPSHOT_BYTES:
            raise EdgequantError(
                f"The states that the methods hand over exceed {_MAX_SNAPSHOT_BYTES // 2**30} GiB. "
                "Make fewer calls in the calibration function."
            )
        items[step.method].append(step.sample)
        counts[step.method] += 1

    for _ in simulate_steps(references, shared, steps, add_step):
        pass
    return {name: SampleStore(items[name], states[name]) for name in references}
