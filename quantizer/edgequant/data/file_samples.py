"""Samples that know where they came from, for the labels and worst samples of `evaluate`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileSamples[Item](Iterator[Item]):
    """An iterator of samples that are read from files.

    Attributes:
        items: One batch of size 1 for each sample.
        names: Each sample's relative path or text.
        paths: The files that are read.
        class_directories: Each image's top-level subdirectory, if all images are in one.
    """

    items: Iterator[Item]
    names: Sequence[str]
    paths: Sequence[Path]
    class_directories: Sequence[str] | None = None

    def __next__(self) -> Item:
        return next(self.items)
