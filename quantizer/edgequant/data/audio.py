"""Reads a directory of audio files as calibration data."""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from ..errors import EdgequantError
from ..utils.files import translate_read_errors

AUDIO_SUFFIXES = (".flac", ".mp3", ".ogg", ".wav")


def find_audio_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the audio files under `directory`, of which there must be one."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    if paths := sorted(path for path in files if path.suffix.lower() in AUDIO_SUFFIXES):
        return paths
    raise EdgequantError(
        f"'{directory}' is not a directory with {', '.join(AUDIO_SUFFIXES)} files."
    )


def read_audio(path: Path, sampling_rate: int, max_seconds: float) -> NDArray[np.float32]:
    """Return the first `max_seconds` of a file, as one channel at `sampling_rate`."""
    with translate_read_errors(path, "audio"), soundfile.SoundFile(path) as file:
        channels = file.read(int(max_seconds * file.samplerate), "float32", always_2d=True)
        samples: NDArray[np.float32] = soxr.resample(
            channels.mean(1), file.samplerate, sampling_rate
        )
    return samples
