"""What the two libraries' fast paths share: the checks of an input, the engine cache, and the encoder's."""

import contextlib
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel
from ...patch import Patch
from ...runtime import Unsupported
from .._common.class_swap import fast_path_class, original_class, swap_class
from .._common.engine_cache import engine_cache
from .encoder import Encoder
from .layers import EncoderLayers

_encoded: ContextVar[dict[nn.Module, tuple[Tensor, Tensor]] | None] = ContextVar("encoded", default=None)


class Expected(Unsupported):
    """A reason that the patch shows, but that needs no warning: the user expects it, or another part gives one."""


class Status:
    """Keeps `patch.skipped` true for one encoder or decoder: it has the reason if the latest call fell back."""

    def __init__(self, patch: Patch, model_name: str, path: str, fallback: str) -> None:
        self._skipped = patch.skipped  # and not the patch, which would keep the model alive
        self.name, self.fallback = f"{model_name}.{path}".lstrip("."), fallback

    def decline(self, reason: object) -> None:
        self._skipped[self.name] = f"{self.fallback}: {reason}"

    def run(self, fast_path: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = fast_path(*args, **kwargs)
        except Unsupported as reason:
            self.decline(reason)
            if isinstance(reason, Expected):
                raise Unsupported from None
            raise
        self._skipped.pop(self.name, None)
        return result

    def predict(self, module: nn.Module, *checks: Callable[[], object]) -> None:
        """Report what is known before any call."""
        try:
            for check in checks:
                check()
            _check_dtype(next(module.parameters()))
        except Unsupported as reason:
            self.decline(reason)


def _check_dtype(x: Tensor) -> None:
    if x.device.type not in ("cpu", "cuda") or x.dtype not in runtime.KERNEL_TYPES:
        remedy = "use float32, float16 or bfloat16, on a CPU or a CUDA device"
        raise Unsupported(f"there is no fast path for {x.dtype} on {x.device.type}; {remedy}")


def check_input(x: Tensor) -> None:
    if reason := why_no_custom_kernel(x):
        raise Unsupported(f"it is under {reason}; call it outside that")
    _check_dtype(x)
    if torch.is_autocast_enabled(x.device.type):
        raise Unsupported("autocast is on; turn it off, and run the model in half precision")


def run_engine(
    owner: nn.Module, module: nn.Module, build: Callable[[], Any], x: Tensor, call: Callable[[Any], Any],
    *, speculate: bool = False, key: tuple[object, ...] = (),
) -> Any:  # fmt: skip
    """Inference mode is turned off, because buffers allocated in it could not be written outside it.

    `key` tells apart whatever else the engine holds, besides `module`.
    """
    torch_internals.check_no_global_hooks()
    cache, device = engine_cache(owner), torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
    with cache.lock, device, torch.inference_mode(False), torch.no_grad():
        key = (x.device, x.dtype, *key)
        return cache.run(module, key, build, call, speculate=lambda engine: speculate)


def encoding_once(transcribe: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a transcription, during which the weights do not change.

    Both libraries encode a window again to detect its language, for each higher temperature, and to time its words.
    """
    context = copy_context()  # there is then nothing to reset, which Ctrl-C could prevent
    context.run(_encoded.set, {})
    return context.run(transcribe, *args, **kwargs)


def already_encoded(module: nn.Module, mel: Tensor) -> Tensor | None:
    if not isinstance(mel, Tensor) or module not in (known := _encoded.get() or {}) or torch.is_grad_enabled():
        return None
    last, features = known[module]
    return features if (last.device, last.dtype) == (mel.device, mel.dtype) and torch.equal(last, mel) else None


def encode(module: nn.Module, layers: Callable[[Any], EncoderLayers], mel: Tensor) -> Tensor:
    """Declines without a warning in training and other special modes."""
    if not isinstance(mel, Tensor) or mel.ndim != 3:
        raise Expected("its input is not a batch of spectrograms; pass [clips, bands, frames]")
    if is_recorded([mel]) or (torch.is_grad_enabled() and is_recorded(list(module.parameters()))):
        raise Expected("gradients are recorded; unless you are training it, call it under torch.no_grad()")
    try:
        check_input(mel)
    except Unsupported as reason:
        raise Expected(*reason.args) from None  # the decoding loop gives that warning
    if (mel.is_cuda and torch.cuda.is_current_stream_capturing()) or torch_internals.is_replica(module):
        raise Expected("it is in a CUDA graph of yours, or under DataParallel; call it outside that")
    features = run_engine(
        module, module, lambda: Encoder(layers(module), mel), mel, lambda encoder: encoder(mel), speculate=mel.is_cuda
    )
    if (known := _encoded.get()) is not None:
        known[module] = mel.clone(), features
    return features


def accelerate_encoder(
    model: nn.Module, name: str, path: str, stock: type, layers: Callable[[Any], EncoderLayers],
    forward: Callable[..., Any], patch: Patch,
) -> None:  # fmt: skip
    """`path` is the encoder's in the model, and `stock` the class that `forward(encoder, ...)` stands in for."""
    encoder, status = model.get_submodule(path), Status(patch, name, path, "Whisper's own encoder runs")
    if original_class(encoder) is not stock:
        patch.skipped[status.name] = f"it is a {type(encoder).__name__}; accelerate it with Whisper's own encoder"
        return
    status.predict(encoder, lambda: layers(encoder))
    owners = weakref.WeakSet([model, encoder])

    def unless_compiling(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            raise Unsupported
        return status.run(forward, *args, **kwargs)

    def free_if_moved(moved: nn.Module) -> None:
        """Moving a model off a GPU should free that GPU's memory at once."""
        for cache in map(engine_cache, owners):
            if any(device != next(moved.parameters()).device for device, *_ in cache.entries):
                cache.clear()

    fast = fast_path_class(encoder, {"forward": unless_compiling}, status.fallback)
    torch_internals.call_after_move(fast, free_if_moved)
    swap_class(encoder, fast, status.name, patch)
