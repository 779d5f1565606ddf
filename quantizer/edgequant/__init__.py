"""A PT2E quantizer for ExecuTorch's XNNPACK and Arm backends."""

import importlib
from typing import TYPE_CHECKING

from .backend.registry import get_target
from .errors import AccuracyError, AccuracyWarning, EdgequantError
from .utils.terminal import suppress_upstream_logs

if TYPE_CHECKING:
    from .api import explain, quantize
    from .backend.capabilities import Capabilities
    from .backend.limits import Limits
    from .backend.target import Advice, Target
    from .config.recipe import Recipe, Rule
    from .data.images import images
    from .data.sequences import SEQUENCE_START
    from .deployment.benchmarking import benchmark
    from .deployment.evaluation import evaluate
    from .deployment.inspection import inspect
    from .export.firmware import FirmwareFiles
    from .export.input_format import ImageFormat
    from .graph.editor import Editor
    from .graph.pass_manager import rewrite
    from .integrations import load_model
    from .pt2e.export_recipe import quantization_recipe
    from .pt2e.quantizer import Quantizer
    from .report import Report
    from .result import Result
    from .scheme import Format, Scheme
    from .training.model import prepare_training

__all__ = [
    "SEQUENCE_START",
    "AccuracyError",
    "AccuracyWarning",
    "Advice",
    "Capabilities",
    "EdgequantError",
    "Editor",
    "FirmwareFiles",
    "Format",
    "ImageFormat",
    "Limits",
    "Quantizer",
    "Recipe",
    "Report",
    "Result",
    "Rule",
    "Scheme",
    "Target",
    "benchmark",
    "evaluate",
    "explain",
    "get_target",
    "images",
    "inspect",
    "load_model",
    "prepare_training",
    "quantization_recipe",
    "quantize",
    "rewrite",
]

# Loaded on first use, so that `edgequant --help` need not import torch.
_NAMES_BY_MODULE = {
    "api": ("explain", "quantize"),
    "pt2e.quantizer": ("Quantizer",),
    "data.sequences": ("SEQUENCE_START",),
    "deployment.benchmarking": ("benchmark",),
    "deployment.evaluation": ("evaluate",),
    "deployment.inspection": ("inspect",),
    "integrations": ("load_model",),
    "data.images": ("images",),
    "pt2e.export_recipe": ("quantization_recipe",),
    "export.firmware": ("FirmwareFiles",),
    "export.input_format": ("ImageFormat",),
    "graph.editor": ("Editor",),
    "graph.pass_manager": ("rewrite",),
    "config.recipe": ("Recipe", "Rule"),
    "report": ("Report",),
    "result": ("Result",),
    "training.model": ("prepare_training",),
    "scheme": ("Format", "Scheme"),
    "backend.capabilities": ("Capabilities",),
    "backend.limits": ("Limits",),
    "backend.target": ("Advice", "Target"),
}


def __getattr__(name: str) -> object:
    if name == "algorithms":
        return importlib.import_module(".algorithms", __name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            with suppress_upstream_logs():
                globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
