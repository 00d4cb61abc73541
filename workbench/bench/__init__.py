"""Measurements. They return data and never draw."""

from .bigvgan import vocoder
from .report import clip, recorded
from .suites import timing as _timing  # noqa: F401 (it registers its kernels)
from .suites.align import speech
from .suites.compat import workaround_costs
from .suites.decode import compare_decoding
from .suites.snake import compare
from .suites.training import compare_training
from .suites.vocoder import compare_vocoders
from .timing import measure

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
