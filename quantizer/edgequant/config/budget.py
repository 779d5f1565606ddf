"""The memory that a lowered program may take."""

import math
from dataclasses import dataclass
from typing import Protocol

from ..errors import EdgequantError


class ProgramSize(Protocol):
    """The measurements of a lowered program that a budget applies to."""

    @property
    def program_kib(self) -> float: ...

    @property
    def ram_kib(self) -> float: ...


@dataclass(frozen=True)
class MemoryBudget:
    """Upper bounds in KiB, each of which may be `None`.

    Attributes:
        max_program_kib: On the `.pte` file and its data files.
        max_ram_kib: On the planned arena plus the largest scratch buffer of a delegate.
    """

    max_program_kib: float | None = None
    max_ram_kib: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise EdgequantError(f"{name} must be a positive number, not {value!r}.")

    @property
    def is_empty(self) -> bool:
        return self.max_program_kib is None and self.max_ram_kib is None

    def compute_usage(self, size: ProgramSize) -> tuple[float, float]:
        """Return the fractions of `max_program_kib` and of `max_ram_kib` that are used."""
        return (
            size.program_kib / (self.max_program_kib or math.inf),
            size.ram_kib / (self.max_ram_kib or math.inf),
        )

    def find_violation(self, size: ProgramSize) -> str | None:
        """Return a clause on each bound that `size` exceeds, if any."""
        program_usage, ram_usage = self.compute_usage(size)
        clauses = []
        if program_usage > 1:
            limit = f"max_program_kib={self.max_program_kib:g}"
            clauses.append(f"the program has {size.program_kib:.1f} KiB, above {limit}")
        if ram_usage > 1:
            limit = f"max_ram_kib={self.max_ram_kib:g}"
            clauses.append(f"the program needs {size.ram_kib:.1f} KiB of RAM, above {limit}")
        return ", and ".join(clauses) or None
