"""Reads and writes users' files, with errors that name the file."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import EdgequantError, get_first_line

type PathLike = str | os.PathLike[str]


@contextmanager
def translate_read_errors(path: Path, expected: str) -> Iterator[None]:
    """Convert any exception in the block to an `EdgequantError` that names `path`.

    Args:
        path: The file that the block reads.
        expected: What the file should be, as in "an image".
    """
    if not path.exists():
        raise EdgequantError(f"There is no file '{path}'.")
    try:
        yield
    except EdgequantError as error:
        raise EdgequantError(f"In '{path}': {error}") from error
    except Exception as error:
        message = f"Cannot read '{path}' as {expected}: {get_first_line(error)}"
        raise EdgequantError(message) from error


def check_output_paths(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Raise unless each of `outputs` is writable, and is neither another output nor an input.

    Paths are compared by the file that they lead to, through symbolic and hard links.
    """
    used_paths = {_identify_file(path): (path, "input") for path in inputs}
    for path in outputs:
        _check_writable(path)
        identity = _identify_file(path)
        if identity in used_paths:
            other, role = used_paths[identity]
            raise EdgequantError(
                f"Cannot write '{path}': it is the same file as the {role} '{other}', "
                "which would be overwritten."
            )
        used_paths[identity] = (path, "output")


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all the files in `contents` or, if one fails, leave every path as it was.

    A symbolic link is followed, and a replaced file keeps its permissions.
    """
    check_output_paths(contents)
    with ExitStack() as cleanup:
        staged_files = {}
        for path, content in contents.items():
            with _translate_write_errors(path):
                staged_files[path] = _stage_file(path.resolve(), content, cleanup)
        with ExitStack() as rollback:
            for path, staged_file in staged_files.items():
                with _translate_write_errors(path):
                    _replace_file(path.resolve(), staged_file, rollback)
            rollback.pop_all()


def _stage_file(destination: Path, content: bytes, cleanup: ExitStack) -> Path:
    """Write `content` to a temporary file on the file system of `destination`."""
    directory = tempfile.TemporaryDirectory(dir=destination.parent, prefix=".edgequant-")
    staged_file = Path(cleanup.enter_context(directory), "new")
    staged_file.write_bytes(content)
    return staged_file


def _replace_file(destination: Path, staged_file: Path, rollback: ExitStack) -> None:
    """Move `staged_file` to `destination` atomically, and register how to undo that."""
    if not destination.exists():
        staged_file.replace(destination)
        rollback.callback(destination.unlink)
        return
    backup = staged_file.with_name("old")
    try:
        backup.hardlink_to(destination)
    except OSError:  # FAT and some network file systems have no hard links.
        shutil.copy2(destination, backup)
    shutil.copymode(destination, staged_file)
    staged_file.replace(destination)
    rollback.callback(backup.replace, destination)


def _check_writable(path: Path) -> None:
    with _translate_write_errors(path):
        directory = path.resolve().parent if path.is_symlink() else path.parent
        if path.is_dir():
            problem = "it is a directory"
        elif path.exists() and not path.is_file():
            problem = "it is not a regular file"
        elif not directory.is_dir():
            problem = f"there is no directory '{directory}'"
        elif not os.access(directory, os.W_OK):
            problem = f"the directory '{directory}' is read-only"
        else:
            return
    raise EdgequantError(f"Cannot write '{path}': {problem}.")


def _identify_file(path: Path) -> tuple[int, int] | str:
    """Return a key that is equal for all paths of one file, whether or not it exists."""
    if path.exists():
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.normcase(path.resolve())


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EdgequantError(f"Cannot write '{path}': {error.strerror or error}.") from error
