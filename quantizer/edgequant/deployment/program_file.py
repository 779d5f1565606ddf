"""Reads a `.pte` file and its `.ptd` files, and checks that this machine can run it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import EdgequantError, create_unknown_name_error
from ..export import runtime
from ..export.program_info import MethodInfo, ProgramInfo, describe_program
from ..utils.files import PathLike, translate_read_errors
from ..utils.upstream import get_ptd_size


@dataclass(frozen=True)
class ProgramFile:
    """A `.pte` file's path and description."""

    path: Path
    info: ProgramInfo

    @classmethod
    def from_path(cls, path: PathLike) -> ProgramFile:
        """Parse the file at `path`."""
        path = Path(path)
        with translate_read_errors(path, "a complete ExecuTorch program"):
            return cls(path, describe_program(path.read_bytes()))

    def get_method(self, name: str) -> MethodInfo:
        """Return the description of the method `name`."""
        if name not in self.info.methods:
            raise create_unknown_name_error("method", name, self.info.methods)
        return self.info.methods[name]

    def check_runnable(self, data_files: Sequence[PathLike] = ()) -> None:
        """Raise unless the runtime has the program's backends and kernels, and its data exist."""
        missing = runtime.find_missing_backends(self.info)
        missing = missing or runtime.find_missing_operators(self.info)
        if missing:
            raise EdgequantError(
                f"This machine cannot run '{self.path}': its ExecuTorch runtime lacks "
                f"{', '.join(missing)}. Run the program on its target device."
            )
        self.find_data_paths(data_files)

    def find_data_paths(self, data_files: Sequence[PathLike] = ()) -> list[Path]:
        """Return `data_files` or, if it is empty, the `.ptd` files that the program names."""
        recorded = [self.path.with_name(Path(name).name) for name in self.info.data_files]
        paths = list(map(Path, data_files)) or recorded
        missing = [f"'{path}'" for path in paths if not path.is_file()]
        if missing or (self.info.needs_data_files and not paths):
            raise EdgequantError(
                f"'{self.path}' keeps weights in {' and '.join(missing) or 'a .ptd file'}, which "
                "is missing. Name the .ptd file with --ptd (data_files in Python)."
            )
        return paths

    @contextmanager
    def open_data_file(self, data_files: Sequence[PathLike] = ()) -> Iterator[Path | None]:
        """Yield one `.ptd` file with all the program's external data, or `None` if it has none."""
        contents = [_read_data_file(path) for path in self.find_data_paths(data_files)]
        with runtime.create_data_file(contents) as path:
            del contents
            yield path


def _read_data_file(path: Path) -> bytes:
    with translate_read_errors(path, "a complete .ptd file"):
        content = path.read_bytes()
        if len(content) < (expected_size := get_ptd_size(content)):
            raise EdgequantError(f"the file is truncated: {len(content)} of {expected_size} bytes.")
        return content
