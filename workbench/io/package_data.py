"""Locates the notebooks and data that ship with the package."""

import wave
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parent.parent
INSTALLED = (_PACKAGE / "data").is_dir()  # from a wheel, and not run from a clone
DATA, NOTEBOOKS = ((_PACKAGE if INSTALLED else _PACKAGE.parent) / name for name in ("data", "notebooks"))
CLIP = DATA / "speech.wav"


def read_wave(path: Path) -> np.ndarray:
    """Return one of the shipped WAV files (16-bit mono) as float32 [samples], without PyAV."""
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
