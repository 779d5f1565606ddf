"""Every use of a private API of PyTorch, torchao or ExecuTorch.

`tests/unit/utils/test_upstream.py` tests each assumption. ExecuTorch is imported on first use.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

if TYPE_CHECKING:
    from executorch.backends.arm.common.arm_compile_spec import ArmCompileSpec
    from executorch.exir import EdgeProgramManager, schema
    from executorch.exir.lowered_backend_module import LoweredBackendModule
    from torch._C._distributed_c10d import Store

__all__ = ["FakeTensor", "FakeTensorMode", "HigherOrderOperator", "OpOverload", "pytree"]


def is_erased(node: Node) -> bool:
    """Return whether `node` has been removed from its graph."""
    return node._erased


def get_module_members(module: nn.Module) -> dict[str, object]:
    """Return the parameters, buffers, submodules and plain attributes of `module` itself."""
    return {**module._parameters, **module._buffers, **module._modules, **vars(module)}


@contextmanager
def enter_fake_mode(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on fake tensors as export does, but without adding guards on dynamic sizes.

    Without the Python dispatcher, ops such as `slice_copy` reject symbolic sizes.
    """
    guard_context = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, guard_context, enable_python_dispatcher():
        yield


def load_exported_program(path: Path) -> ExportedProgram:
    """Load a `.pt2` file. `torch.export.load` would log the error and raise a vaguer one."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(str(path)).exported_programs["model"]


def add_named_data(manager: EdgeProgramManager, key: str, data: bytes) -> None:
    """Store `data` under `key` in the `.pte` file that `manager` will produce."""
    manager._named_data_store.add_named_data(key, data)


def add_constant_methods(manager: EdgeProgramManager, values: Mapping[str, object]) -> None:
    """Give the program of `manager` a method that returns each of `values`."""
    if values:
        manager._config_methods = {**(manager._config_methods or {}), **values}


def parse_pte(content: bytes) -> tuple[schema.Program, int]:
    """Return the flatbuffer of a `.pte` file, and the offset of its first data segment."""
    from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program
    from executorch.exir._serialize._program import _get_extended_header

    header = _get_extended_header(content)
    if header is None:
        return _flatbuffer_to_program(content), len(content)
    return _flatbuffer_to_program(content[: header.program_size]), header.segment_base_offset


def merge_ptd_files(contents: Sequence[bytes]) -> bytes:
    """Return one `.ptd` file with the entries of several."""
    from executorch.exir._serialize._cord import Cord
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer = FlatTensorSerializer()
    buffers: list[bytes] = []
    entries = {}
    for content in contents:
        payload = serializer.deserialize(Cord(content))
        for key, entry in payload.named_data.items():
            entry.buffer_index += len(buffers)
            entries[key] = entry
        buffers += payload.buffers
    return bytes(serializer.serialize(DataPayload(buffers, entries)))


def set_runtime_thread_count(thread_count: int) -> None:
    """Resize the ExecuTorch runtime's thread pool. No program may be loaded at the time."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(thread_count)


def get_ptd_size(content: bytes) -> int:
    """Return the size that the header of a `.ptd` file declares."""
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorHeader

    header = FlatTensorHeader.from_bytes(content[8:64])
    if not header.is_valid():
        raise ValueError("the header is invalid")
    return int(header.segment_base_offset + header.segment_data_size)


def get_default_store() -> Store:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def get_input_spec(module: GraphModule) -> pytree.TreeSpec:
    """Return the structure of `(args, kwargs)` that an exported module takes."""
    return module._in_spec


def register_embedding_ops() -> None:
    """Define `quantized_decomposed.embedding_byte` and its relatives."""
    importlib.import_module("executorch.exir.passes._quant_patterns_and_replacements")


def call_before_batch_norm_fold(callback: Callable[[GraphModule], None]) -> None:
    """Make `prepare_pt2e` show each graph to `callback` first. It has no hook for that."""
    from torchao.quantization.pt2e import quantize_pt2e

    fold = quantize_pt2e._fuse_conv_bn_

    def inspect_and_fold(module: GraphModule) -> None:
        callback(module)
        fold(module)

    quantize_pt2e._fuse_conv_bn_ = inspect_and_fold


def serialize_exported_graph(program: ExportedProgram) -> str:
    """Return the graph and signature of `program` as JSON, without its tensors."""
    from torch._export.serde import serialize

    return serialize.serialize(program).exported_program.decode()


def deserialize_exported_graph(
    text: str, state_dict: dict[str, Tensor], constants: dict[str, Tensor]
) -> ExportedProgram:
    """Invert `serialize_exported_graph`. Unlike `torch.export.load`, this unpickles nothing."""
    from torch._export.serde import schema, serialize

    graph = serialize._bytes_to_dataclass(schema.ExportedProgram, text.encode())
    graph.guards_code = []
    return serialize.ExportedProgramDeserializer().deserialize(graph, state_dict, constants)


def get_arm_output_format(spec: ArmCompileSpec) -> str:
    """Return `tosa`, `vela` or `vgf`."""
    return str(spec._get_output_format())


def get_arm_artifact_directory(delegate: LoweredBackendModule) -> Path:
    """Return the directory of an Arm delegate's intermediate files."""
    values = {spec.key: spec.value for spec in delegate.compile_specs}
    return Path(values["debug_artifact_path"].decode())


def get_vela_scratch_bytes(delegate: LoweredBackendModule) -> int:
    """Return the size of the scratch buffer that an Ethos-U delegate requests at run time."""
    return int(delegate.meta["_delegate_info_meta"]["vela_io"].scratch_size)


def register_llm_ops() -> None:
    """Define `llama.custom_sdpa` and its relatives, and register their runtime kernels."""
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return a counter that each in-place write to `tensor` increments."""
    return tensor._version
