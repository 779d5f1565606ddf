"""`hf:NAME`: models from `transformers`. Each kind of model has a module, and a line below."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import transformers
from transformers import AutoConfig, PreTrainedConfig

from ...errors import EdgequantError
from ..loaded_model import LoadedModel, LoadOptions
from .image_models import is_image_model, load_image_model
from .language_models import is_language_model, load_language_model
from .speech_models import is_speech_model, load_speech_model
from .text_encoders import is_text_encoder, load_text_encoder

type Predicate = Callable[[PreTrainedConfig], bool]
type Loader = Callable[[str, PreTrainedConfig, LoadOptions], LoadedModel]

# The first kind whose predicate accepts the model's configuration loads it.
_KINDS: dict[str, tuple[Predicate, Loader]] = {
    "Whisper models": (is_speech_model, load_speech_model),
    "image models": (is_image_model, load_image_model),
    "causal language models": (is_language_model, load_language_model),
    "text encoders": (is_text_encoder, load_text_encoder),
}


def load_huggingface_model(name: str, options: LoadOptions) -> LoadedModel:
    """Return the model with the Hub name or directory `name`. Its own code is never run."""
    with _hide_progress_bars():
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        for is_kind, load in _KINDS.values():
            if is_kind(config):
                return load(name, config, options)
    architecture = ", ".join(config.architectures or [config.model_type])
    raise EdgequantError(
        f"hf:{name} is a {architecture}, and hf: loads only {', '.join(_KINDS)}. "
        "Export the model with torch.export.save, and pass the .pt2 file."
    )


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the library's progress bars outside a terminal, where they would fill a log."""
    if sys.stderr.isatty() or not transformers.logging.is_progress_bar_enabled():
        yield
        return
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.enable_progress_bar()
