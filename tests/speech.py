"""The shipped clip with PocketSphinx's word times, which owe nothing to Whisper; and Whispers with random weights."""

import numpy as np
import torch
import whisper
from scipy.io import wavfile

import workbench as wb

RATE = 16000
SAMPLES = wavfile.read(wb.bench.clip())[1] / np.float32(32768)
TEXT = wb.bench.clip().with_suffix(".txt").read_text().strip()
TIMES = np.loadtxt(wb.bench.clip().with_suffix(".wrd"), usecols=(0, 1)) / RATE


def times(alignment):
    return np.array([(word.start, word.end) for word in alignment.words])


def error(alignment, expected=TIMES):
    """The mean, in ms."""
    return 1000 * np.abs(times(alignment) - expected).mean()


def hiss(seconds, level=0.002):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE)).astype(np.float32)


def assert_in_order(alignment, seconds):
    flat = times(alignment).ravel()
    assert (np.diff([0, *flat, seconds]) >= 0).all(), flat
    assert all(0 <= word.confidence <= 1 for word in alignment.words)


def random_whisper(**changes):
    sizes = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 448}
    for part in ("audio", "text"):
        sizes |= {f"n_{part}_state": 32, f"n_{part}_head": 2, f"n_{part}_layer": 2}
    model = whisper.Whisper(whisper.ModelDimensions(**sizes | changes))
    torch.nn.init.normal_(model.decoder.positional_embedding)  # Whisper leaves it empty
    return model
