"""The marker that separates the sequences of a stateful model's calibration data."""

import enum


class SequenceStart(enum.Enum):
    """The type of `SEQUENCE_START`. An enum member keeps its identity across processes."""

    SEQUENCE_START = enum.auto()

    def __repr__(self) -> str:
        return "edgequant.SEQUENCE_START"


SEQUENCE_START = SequenceStart.SEQUENCE_START
"""An item of calibration data that resets the model's state before the next batch."""
