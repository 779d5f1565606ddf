"""An imaginary NPU: XNNPACK's ops with power-of-two scales, and softsign as a lookup table."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from edgequant import Editor, Format, rewrite
from edgequant.graph import qdq
from edgequant.graph.nodes import is_op, source
from edgequant.scheme import INT8, INT8_WEIGHT
from edgequant.targets import xnnpack
from edgequant_annotators import Activation, Annotator


@torch.library.custom_op("acme::softsign", mutates_args=())
def softsign(x: Tensor) -> Tensor:
    return torch.nn.functional.softsign(x)


def _index_table(codes: Tensor, table: Tensor) -> Tensor:
    return table[codes.long() - INT8.low]


lookup = torch.library.custom_op("acme::lookup", _index_table, mutates_args=())
softsign.register_fake(lambda x: torch.empty_like(x))
lookup.register_fake(lambda codes, table: torch.empty_like(codes))
acme = torch.ops.acme


@rewrite(qdq.QUANTIZE)
def replace_softsign_with_table(quantize: Node, edit: Editor) -> Node | None:
    """`quantize(softsign(dequantize(x)))` becomes one lookup from integers to integers."""
    op = source(quantize)
    if not (is_op(op, acme.softsign) and is_op(dequantize := source(op), qdq.DEQUANTIZE)):
        return None
    input_grid, output_grid = qdq.Grid.of(dequantize), qdq.Grid.of(quantize)
    values = (torch.arange(INT8.low, INT8.high + 1) - input_grid.zero_point) * input_grid.scale
    table = edit.constant(output_grid.codes(softsign(values)))
    return edit.beside(op)(acme.lookup.default, source(dequantize), table)


def _decompose_custom_ops(program: ExportedProgram) -> ExportedProgram:
    """A real partner calls its compiler. Here ExecuTorch's own kernels replace the NPU's."""
    decompositions = {
        acme.lookup.default: _index_table,
        acme.softsign.default: torch.nn.functional.softsign,
    }
    return program.run_decompositions(decompositions)


POWER_OF_TWO = Format(
    "int8", replace(INT8, power_of_two=True), replace(INT8_WEIGHT, power_of_two=True)
)

ACME = xnnpack.XNNPACK.extend(
    "acme",
    [Annotator(acme.softsign, x=Activation)],
    fusions=[replace_softsign_with_table],
    formats=[POWER_OF_TWO],
    ladder=("int8", "float"),
    advise=lambda graph: {},
    lower=lambda program: xnnpack.lower(_decompose_custom_ops(program)),
    runner=lambda program: xnnpack.runner(_decompose_custom_ops(program)),
    description="An example NPU that rescales by shifting",
)
