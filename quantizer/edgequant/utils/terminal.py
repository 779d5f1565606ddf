"""Shows progress, and hides the output of upstream libraries. It does not import torch."""

import io
import logging
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

# Receives the name of the current stage, and the completed fraction of that stage.
type ProgressCallback = Callable[[str, float], object]

_UPSTREAM_PACKAGES = "torch|torchao|executorch|ethosu|tosa_tools|transformers|huggingface_hub|timm"
_UPSTREAM_PATH = re.compile(rf"[/\\]({_UPSTREAM_PACKAGES})[/\\]")
_BAR_FORMAT = "{percentage:3.0f}%|{bar:24}| {elapsed} {desc}"


def is_verbose() -> bool:
    """Return whether upstream output is requested, by the level DEBUG on the `edgequant` logger."""
    return logging.getLogger("edgequant").isEnabledFor(logging.DEBUG)


@contextmanager
def suppress_upstream_logs() -> Iterator[None]:
    """Hide upstream's warnings and log records in the block, unless `is_verbose()`.

    Some ExecuTorch modules configure the root logger on import, which is undone as well.
    """
    if is_verbose():
        yield
        return
    create_record = logging.getLogRecordFactory()
    root_level, root_handlers = logging.root.level, list(logging.root.handlers)

    def create_filtered_record(*args: object, **kwargs: object) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        if record.levelno and _UPSTREAM_PATH.search(record.pathname):
            # Below every handler's level. `logging.disable` would hide the caller's records too.
            record.levelno = logging.NOTSET - 1
        return record

    logging.setLogRecordFactory(create_filtered_record)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=rf"({_UPSTREAM_PACKAGES})\b")
            # These are attributed to the caller of the deprecated function.
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", category=DeprecationWarning)
            yield
    finally:
        logging.setLogRecordFactory(create_record)
        logging.root.setLevel(root_level)
        logging.root.handlers[:] = root_handlers


@contextmanager
def suppress_stdout() -> Iterator[None]:
    """Discard what Python code, such as Vela, prints in the block, unless `is_verbose()`."""
    with redirect_stdout(sys.stdout if is_verbose() else io.StringIO()):
        yield


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """As `suppress_stdout`, for `sys.stderr`, to which the ExecuTorch runtime logs."""
    with redirect_stderr(sys.stderr if is_verbose() else io.StringIO()):
        yield


@contextmanager
def show_progress(callback: ProgressCallback | None = None) -> Iterator[ProgressCallback]:
    """Yield `callback` or, if it is `None`, one that draws a bar in a terminal or notebook."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if callback or not is_interactive:
        yield callback or (lambda stage, fraction: None)
        return
    from tqdm import tqdm

    # tqdm draws nothing in a terminal that reports a size of 0, as a container's may.
    columns, rows = shutil.get_terminal_size()
    bar = tqdm(
        total=1.0, bar_format=_BAR_FORMAT, leave=False, miniters=0, ncols=columns, nrows=rows
    )
    with bar:

        def update_bar(stage: str, fraction: float) -> None:
            bar.n = min(fraction, 1.0)
            bar.set_description_str(stage, refresh=stage != bar.desc)
            bar.update(0)

        yield update_bar
