"""Parses one item of calibration data as the arguments of a call."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import EdgequantError, create_unknown_name_error
from ..utils.upstream import pytree

# Positional and keyword arguments.
type Call = tuple[tuple[object, ...], dict[str, object]]

LABEL_KEYS = ("label", "labels")


@dataclass(frozen=True)
class Parameters:
    """The parameter names of a model's `forward`."""

    positional: tuple[str, ...]
    required: tuple[str, ...]
    keywords: tuple[str, ...]
    has_var_positional: bool = False
    has_var_keyword: bool = False

    @classmethod
    def from_module(cls, model: nn.Module) -> Parameters:
        """Return the parameters of `model.forward`."""
        parameters = inspect.signature(model.forward).parameters.values()
        kinds = {p.kind for p in parameters}
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            positional=tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
            required=tuple(p.name for p in named if p.default is p.empty),
            keywords=tuple(p.name for p in named),
            has_var_positional=inspect.Parameter.VAR_POSITIONAL in kinds,
            has_var_keyword=inspect.Parameter.VAR_KEYWORD in kinds,
        )

    def parse_item(self, item: object, from_data_loader: bool = False) -> Call:
        """Return the call that an item of data stands for, without its labels.

        Args:
            item: A tensor, a sequence of inputs, or a mapping from parameter name to input.
            from_data_loader: Whether `item` came from a `DataLoader`, whose items usually end in
                a label.
        """
        return self.parse_labeled_item(item, from_data_loader)[0]

    def parse_labeled_item(self, item: object, from_data_loader: bool) -> tuple[Call, object]:
        """Return the call as `parse_item` does, and the item's labels or `None`."""
        if isinstance(item, Mapping):
            label_keys = [key for key in LABEL_KEYS if key in item and key not in self.required]
            inputs = {name: value for name, value in item.items() if name not in label_keys}
            return ((), self._parse_keywords(inputs)), item[label_keys[0]] if label_keys else None
        if isinstance(item, Tensor | np.ndarray):
            return (convert_arrays((item,)), {}), None
        if not isinstance(item, tuple | list):
            raise EdgequantError(
                "Each calibration item must be a tensor, a tuple of inputs or a dict of them "
                f"by name, not a {type(item).__name__}."
            )
        if len(item) == 2 and self._holds_all_inputs(item[0], from_data_loader):
            return self.parse_item(item[0]), item[1]
        has_label = self._ends_in_label(item, from_data_loader)
        args = tuple(item[:-1] if has_label else item)
        if len(args) > len(self.positional) and not self.has_var_positional:
            raise EdgequantError(
                f"A calibration item has {len(item)} values, but the model takes "
                f"{len(self.positional)}: {', '.join(self.positional)}."
            )
        return (convert_arrays(args), {}), item[-1] if has_label else None

    def _parse_keywords(self, inputs: dict[str, object]) -> dict[str, object]:
        if self.has_var_keyword:
            return convert_arrays(inputs)
        unknown_names = [name for name in inputs if name not in self.keywords]
        # A tokenizer returns more keys than some models take, but if an input is missing as well
        # the unknown key is probably that input, misspelled.
        if unknown_names and not inputs.keys() >= set(self.keywords):
            raise create_unknown_name_error("input", unknown_names[0], self.keywords)
        return convert_arrays({name: x for name, x in inputs.items() if name in self.keywords})

    def _holds_all_inputs(self, first: object, from_data_loader: bool) -> bool:
        """Return whether the first element of a pair is all the inputs, and the second a label."""
        if isinstance(first, Mapping):
            return not first.keys().isdisjoint(self.keywords)
        return from_data_loader and isinstance(first, tuple | list) and len(self.positional) > 1

    def _ends_in_label(self, item: Sequence[object], from_data_loader: bool) -> bool:
        if len(item) <= max(len(self.required), 1):
            return False
        if len(item) > len(self.positional) and not self.has_var_positional:
            return True
        # An optional parameter could take the value, but one number per sample is a class index.
        return from_data_loader and getattr(item[-1], "ndim", 1) == 1


def convert_arrays[Tree](tree: Tree) -> Tree:
    """Return the pytree `tree` with every array and tensor as a detached tensor."""
    converted: Tree = pytree.tree_map_only((np.ndarray, Tensor), _to_tensor, tree)
    return converted


def _to_tensor(array: Tensor | np.ndarray) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype.kind not in "biuf":
        raise EdgequantError(f"The calibration data hold {array.dtype.name} values, not numbers.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
