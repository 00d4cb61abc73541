"""Measurements. They return data and never draw."""

from .activations import compare
from .aligning import speech
from .decoding import compare_decoding
from .files import clip, recorded
from .generator import vocoder
from .timing import measure
from .training import compare_training
from .vocoders import compare_vocoders
from .workarounds import workaround_costs

__all__ = [
    "clip",
    "compare",
    "compare_decoding",
    "compare_training",
    "compare_vocoders",
    "measure",
    "recorded",
    "speech",
    "vocoder",
    "workaround_costs",
]
