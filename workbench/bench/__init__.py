"""Measurements. They return data and never draw."""

from .activations import compare
from .decoding import compare_decoding
from .files import clip, recorded
from .generator import vocoder
from .timing import measure
from .workarounds import workaround_costs

__all__ = ["clip", "compare", "compare_decoding", "measure", "recorded", "vocoder", "workaround_costs"]
