"""Checks and measurements of kernels and models. They return data, which `ui` draws."""

from .bigvgan import vocoder
from .kernel_benchmark import KernelBenchmark
from .layer_arguments import layer_inputs
from .report import clip, recorded
from .suites import conv as _conv  # noqa: F401 (it registers its kernel)
from .suites import timing as _timing  # noqa: F401 (it registers its kernels)
from .suites.align import speech
from .suites.compat import workaround_costs
from .suites.decode import compare_decoding
from .suites.snake import compare
from .suites.training import compare_training
from .suites.vocoder import compare_vocoders
from .sweep import load_sweep
from .timing import measure

__all__ = [
    "KernelBenchmark",
    "clip",
    "compare",
    "compare_decoding",
    "compare_training",
    "compare_vocoders",
    "layer_inputs",
    "load_sweep",
    "measure",
    "recorded",
    "speech",
    "vocoder",
    "workaround_costs",
]
