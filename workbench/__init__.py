"""Fused kernels for audio models. `docs/api.md` lists what is public; everything else may change.

Importing this package loads neither torch nor Triton: each name is imported when it is first used.
"""

# ruff: noqa: F401 (the imports under TYPE_CHECKING are for editors and type checkers)
import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from . import bench, compat, ui
    from .alignment import Alignment, align, transcribe
    from .bench.profile import profile
    from .bench.tuning import tune
    from .dispatch.fx import dispatch_blas
    from .dispatch.relax import BLASDispatch
    from .io.audio import load_audio
    from .kernels.conv import conv1d
    from .kernels.dtw import dtw
    from .kernels.linear import linear
    from .kernels.median import median_filter
    from .kernels.snake import alias_free_snake, snake
    from .kernels.snake.filters import kaiser_sinc
    from .models import accelerate
    from .models.replacement import replace
    from .models.streaming.offline import run_batched, run_tiled
    from .models.streaming.stream import Stream, push_streams
    from .models.whisper.loading import load_whisper

__version__ = "0.3.0"

_MODULE_OF = {
    "Alignment": ".alignment",
    "BLASDispatch": ".dispatch.relax",
    "Stream": ".models.streaming.stream",
    "accelerate": ".models",
    "alias_free_snake": ".kernels.snake",
    "align": ".alignment",
    "conv1d": ".kernels.conv",
    "dispatch_blas": ".dispatch.fx",
    "dtw": ".kernels.dtw",
    "kaiser_sinc": ".kernels.snake.filters",
    "linear": ".kernels.linear",
    "load_audio": ".io.audio",
    "load_whisper": ".models.whisper.loading",
    "median_filter": ".kernels.median",
    "profile": ".bench.profile",
    "push_streams": ".models.streaming.stream",
    "replace": ".models.replacement",
    "run_batched": ".models.streaming.offline",
    "run_tiled": ".models.streaming.offline",
    "snake": ".kernels.snake",
    "transcribe": ".alignment",
    "tune": ".bench.tuning",
}
__all__ = sorted([*_MODULE_OF, "bench", "compat", "ui"])


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _MODULE_OF:
        globals()[name] = getattr(_importlib.import_module(_MODULE_OF[name], __name__), name)
        return globals()[name]
    return _importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return list(__all__)
