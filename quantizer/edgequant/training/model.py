"""A quantized result as a module that an ordinary training loop can optimize."""

import copy
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import Argument, get_arguments

from ..errors import EdgequantError
from ..evaluation.simulator import Simulator
from ..graph import qdq
from ..graph.buffers import get_mutable_buffers
from ..graph.editor import Editor, erase_unused
from ..graph.layers import LAYERS
from ..graph.nodes import get_constant, is_op, source
from ..graph.outputs import is_data_dependent
from ..graph.pass_manager import run_passes
from ..program.inputs import Sample
from ..result import Result
from .straight_through import LatentConstant, get_training_kernel


def prepare_training(result: Result) -> TrainableModel:
    """Return a module that starts from the weights and qparams of `result`, a copy of them."""
    if not isinstance(result, Result):
        kind = type(result).__name__
        raise EdgequantError(f"prepare_training takes what quantize returns, not a {kind}.")
    return TrainableModel(result)


class TrainableModel(nn.Module):
    """Computes what the quantized model does. Its parameters are the layers' weights and biases.

    The qparams are fixed, and batch norms are folded, so it has no statistics to update and behaves
    alike in training and evaluation mode. Inputs may have any size on their first axis.
    """

    def __init__(self, result: Result) -> None:
        super().__init__()
        self._result = result
        self.graph_module = copy.deepcopy(result.copy_module())
        operands = _iterate_stored_operands(self.graph_module)
        self.latents = nn.ModuleList(map(LatentConstant, operands))
        if not self.latents:
            raise EdgequantError("The model has no convolution or linear layer to train.")

    def forward(self, *args: object, **kwargs: object) -> Argument:
        graph = self.graph_module.graph
        operands = _iterate_stored_operands(self.graph_module)
        constants = {x: latent() for x, latent in zip(operands, self.latents, strict=True)}
        kernels = {x: get_training_kernel(x) for x in graph.nodes if x.op == "call_function"}
        kernels |= dict.fromkeys(constants, lambda node, values: constants[node])
        sample = self._result.signature.flatten_call((args, kwargs))
        outputs = self._run_batch(Simulator(self.graph_module, kernels=kernels), sample)
        return graph.process_outputs(outputs)

    def create_result(self) -> Result:
        """Return a new result with the trained weights. Training may continue afterwards."""
        module = self._result.copy_module()
        operands = list(_iterate_stored_operands(module))
        for operand, latent in zip(operands, self.latents, strict=True):
            assert isinstance(latent, LatentConstant)
            if not latent.value.isfinite().all():
                raise EdgequantError(
                    f"Training diverged: '{operand.name}' is not finite. Lower the learning rate."
                )
            stored = source(operand) if latent.is_quantized else operand
            value = latent.round_value().to(stored.meta["val"].device)
            constant = Editor(stored).constant(value, stored)
            if latent.is_quantized:
                operand.replace_input_with(stored, constant)
            else:
                operand.replace_all_uses_with(constant)
            erase_unused(stored)
        run_passes(module, self._result.target.workarounds)  # some depend on the weights
        return self._result.replace_module(
            module, f"trained {len(self.latents)} weights and biases"
        )

    def _run_batch(self, simulator: Simulator, sample: Sample) -> list[Argument]:
        """Split the first axis into chunks of the exported size, and join their outputs."""
        tensors = {index: x for index, x in enumerate(sample) if isinstance(x, Tensor)}
        chunk_sizes = {
            index: spec.bounds[0][1]
            for index, spec in enumerate(self._result.signature.inputs)
            if spec and spec.shape
            if not spec.bounds[0][0] <= len(tensors[index]) <= spec.bounds[0][1]
        }
        if not chunk_sizes:
            return simulator.run(sample)
        sizes = {(len(tensors[index]), size) for index, size in chunk_sizes.items()}
        if len(sizes) > 1 or get_mutable_buffers(self.graph_module):
            raise EdgequantError(
                "A model with state, or with inputs of different batch sizes, can only be trained "
                f"at the sizes of its export, {sorted(set(chunk_sizes.values()))}."
            )
        ((batch_size, chunk_size),) = sizes
        # The last chunk is filled up with the first samples, whose outputs are dropped again.
        rows = torch.arange(math.ceil(batch_size / chunk_size) * chunk_size) % batch_size
        chunks = {index: tensors[index][rows.view(-1, chunk_size)] for index in chunk_sizes}

        def run_chunk(inputs: Mapping[int, Tensor]) -> list[Argument]:
            return simulator.run([inputs.get(index, x) for index, x in enumerate(sample)])

        if any(map(is_data_dependent, self.graph_module.graph.nodes)):
            raise EdgequantError(
                f"A model with data-dependent shapes trains only at batch size {chunk_size}."
            )
        outputs = torch.vmap(run_chunk)(chunks)
        return [
            x.flatten(0, 1)[: batch_size * x.shape[1] // chunk_size] if x.dim() > 1 else x.mean()
            for x in outputs
        ]


def _iterate_stored_operands(module: GraphModule) -> Iterator[Node]:
    """Yield each layer's weight and bias once: a constant, or the dequantize node of one."""
    layers = (node for node in module.graph.nodes if is_op(node, *LAYERS))
    operands = (get_arguments(layer)[name] for layer in layers for name in ("weight", "bias"))
    for operand in dict.fromkeys(operands):
        if qdq.is_quantized_constant(operand) or get_constant(operand) is not None:
            yield operand
