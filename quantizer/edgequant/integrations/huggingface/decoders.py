"""What language and speech decoders share: attention that can be given a KV cache."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import AttentionInterface, PreTrainedTokenizerBase

from ...data.stream import export_model
from ...errors import EdgequantError
from ...graph.causal_attention import CAUSAL_ATTENTION

MIN_CONTEXT_LENGTH, DEFAULT_CONTEXT_LENGTH = 16, 2048
EXAMPLE_LENGTH = 5


def compute_causal_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """An attention function for `transformers`, on tensors of [1, head, position, channel]."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    operands = (x.transpose(1, 2).contiguous() for x in (query, key, value))
    return CAUSAL_ATTENTION(*operands, scale, sliding_window, softcap), None


def register_attention(function: Callable[..., tuple[Tensor, None]]) -> str:
    """Register an attention function, and return its name for `set_attn_implementation`."""
    name = f"edgequant_{function.__name__}"
    AttentionInterface.register(name, function)
    return name


def get_context_length(name: str, limit: int | None, requested: int | None) -> int:
    """Return the size of the KV cache for the model `name`, which has `limit` positions."""
    if requested is None:
        return min(DEFAULT_CONTEXT_LENGTH, limit or DEFAULT_CONTEXT_LENGTH)
    if not MIN_CONTEXT_LENGTH <= requested <= (limit or requested):
        allowed = f"{MIN_CONTEXT_LENGTH} to {limit}" if limit else f"at least {MIN_CONTEXT_LENGTH}"
        raise EdgequantError(
            f"max_context_length must be {allowed} for hf:{name}, not {requested}."
        )
    return requested


def compute_positions(tokens: Tensor, input_pos: Tensor) -> Tensor:
    """Return the position of each of `tokens`, the first of which is at `input_pos`."""
    return (torch.arange(tokens.shape[1], device=tokens.device) + input_pos)[None]


def create_prompt(token_ids: list[int]) -> tuple[Tensor, Tensor]:
    """Return the `tokens` and `input_pos` of the start of a text."""
    return torch.tensor([token_ids]), torch.zeros(1, dtype=torch.int64)


def export_decoder(model: nn.Module, context_length: int, *extra: object) -> ExportedProgram:
    """Export `model(tokens, input_pos, *extra)` for 1 to `context_length` tokens."""
    tokens, input_pos = create_prompt([0] * EXAMPLE_LENGTH)
    inputs = (tokens, input_pos, *extra)
    shapes = torch.export.ShapesCollection()
    shapes[tokens] = {1: Dim("length", min=1, max=context_length)}
    with torch.no_grad():
        return export_model(model, (inputs, {}), shapes.dynamic_shapes(model, inputs))


def serialize_tokenizer(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return the contents of the tokenizer's files, by file name."""
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        paths = sorted(filter(Path.is_file, Path(directory).iterdir()))
        # The program may be saved in the model's own directory, whose files must not change.
        originals = (Path(tokenizer.name_or_path, path.name) for path in paths)
        return {
            path.name: (original if original.is_file() else path).read_bytes()
            for path, original in zip(paths, originals, strict=True)
        }
