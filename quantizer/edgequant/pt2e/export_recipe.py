"""edgequant inside `executorch.export`."""

from collections.abc import Iterable
from typing import Any

from executorch.export import QuantizationRecipe

from ..config.recipe import RecipeLike
from .quantizer import Quantizer


def quantization_recipe(
    target: object = "xnnpack",
    recipe: RecipeLike = None,
    *,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    **options: Any,
) -> QuantizationRecipe:
    """The quantization part of an `ExportRecipe`.

    `calibration` holds input tuples; without it ExecuTorch calibrates on the example inputs.
    `options` are other fields of `QuantizationRecipe`, such as `is_qat` and `train_fn`.
    """
    quantizer = Quantizer(target, recipe, qat=options.get("is_qat", False))
    if calibration is not None:
        options["calibration_inputs_fn"] = lambda: calibration
    return QuantizationRecipe(
        quantizers=[quantizer],
        pre_prepare_passes=[quantizer.preprocess, *options.pop("pre_prepare_passes", ())],
        post_convert_passes=[quantizer.fuse, *options.pop("post_convert_passes", ())],
        **options,
    )
