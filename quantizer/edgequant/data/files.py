"""Reads arrays and exported programs from files."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import Tensor
from torch.export import ExportedProgram

from ..errors import EdgequantError
from ..utils.files import PathLike, translate_read_errors
from ..utils.upstream import load_exported_program

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")


def read_arrays(path: PathLike) -> Mapping[str, Tensor | np.ndarray]:
    """Return the arrays of an `.npy`, `.npz` or `.safetensors` file by name, without unpickling.

    The array of an `.npy` file is named `arr_0`, as `numpy.savez` names an unnamed array.
    """
    path = Path(path)
    if path.is_dir():
        raise EdgequantError(
            f"'{path}' is a directory: read it with edgequant.images(directory, ...)."
        )
    suffix = path.suffix.lower()
    with translate_read_errors(path, f"a complete {suffix} file of numbers"):
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if suffix not in ARRAY_SUFFIXES:
            raise EdgequantError("data must be an .npy, .npz or .safetensors file.")
        with path.open("rb") as file:
            if suffix == ".npy":
                return {"arr_0": np.lib.format.read_array(file, allow_pickle=False)}
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))


def read_program(path: PathLike) -> ExportedProgram:
    """Return the program in a `.pt2` file. PyTorch may unpickle parts of such a file."""
    path = Path(path)
    with translate_read_errors(path, "a complete program from torch.export.save"):
        zipfile.ZipFile(path).close()
        try:
            return load_exported_program(path)
        except NotImplementedError as error:
            if match := re.search(r"Deserializing (\S+)\.(\w+) in pytree", str(error)):
                raise EdgequantError(
                    f"the model uses the type {match[2]}. Add --import {match[1]}"
                ) from error
            raise
