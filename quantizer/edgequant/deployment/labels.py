"""Finds the class labels of evaluation data."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from ..errors import EdgequantError


def to_class_indices(labels: object) -> list[int]:
    """Return an item's labels as integers, or an empty list if they are not class indices."""
    if not isinstance(labels, Tensor | np.ndarray | np.integer | int | list | tuple):
        return []
    array = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    is_vector = np.squeeze(array).ndim <= 1
    return array.reshape(-1).tolist() if array.dtype.kind in "iu" and is_vector else []


def map_class_directories(
    directories: Sequence[str], class_count: int, class_indices: Mapping[str, int]
) -> list[int]:
    """Return the class index of each image, given the name of its subdirectory.

    Args:
        directories: Each image's subdirectory.
        class_count: The number of classes in the model's output.
        class_indices: The model's own class names, if it has any.
    """
    names = sorted(set(directories))
    if class_indices.keys() >= set(names):
        index_by_name = class_indices
    elif all(name.isdecimal() and int(name) < class_count for name in names):
        index_by_name = {name: int(name) for name in names}
    elif len(names) == class_count:
        # The convention of torchvision's ImageFolder.
        index_by_name = {name: index for index, name in enumerate(names)}
    else:
        raise EdgequantError(
            f"the {len(names)} subdirectories are neither class indices, nor the model's class "
            f"names, nor one for each of its {class_count} classes"
        )
    return [index_by_name[name] for name in directories]


def predict_class(output: Tensor) -> int | None:
    """Return the class that one sample's output selects, or `None` if it is not a classifier's."""
    if not output.is_floating_point():
        return int(output) if output.numel() == 1 else None
    return int(output.argmax()) if output.squeeze().dim() == 1 else None


def compute_accuracy(predictions: Sequence[int | None], labels: Sequence[int]) -> float:
    """Return the fraction of `predictions` that equal their label."""
    matches = [prediction == label for prediction, label in zip(predictions, labels, strict=True)]
    return sum(matches) / len(matches)
