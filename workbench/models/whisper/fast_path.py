"""Holds what the two libraries' fast paths share: their state, the checks of an input, and the encoder's path."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...graph.module_state import original_class
from ...kernels._common import torch_internals
from ...kernels._common.torch_modes import is_recorded, why_no_custom_kernel
from ...patch import Patch
from ...reasons import Declined, Reason, bypass, decline
from ..state import ModuleState, fast_path_class, installed_state, state_of
from .encoder import Encoder
from .layers import EncoderLayers

_encoded: ContextVar[dict[nn.Module, tuple[Tensor, Tensor]] | None] = ContextVar("encoded", default=None)


class WhisperState(ModuleState):
    """Holds the state of an accelerated encoder, or of a whole Whisper. In the latter, the engine is the Decoder.

    It keeps `patch.skipped[label]` up to date: the entry gives the reason if the latest call fell back.
    """

    def __init__(self, module: nn.Module, name: str, patch: Patch, label: str, fallback: str) -> None:
        super().__init__(module, name, patch)
        self._skipped, self._label, self._fallback = patch.skipped, label.lstrip("."), fallback

    def report(self, reason: Reason | None) -> None:
        if reason is None:
            self._skipped.pop(self._label, None)
        else:
            self._skipped[self._label] = f"{self._fallback}: {reason}"

    def predict(self, module: nn.Module, *checks: Callable[[], object]) -> None:
        """Run `checks` and check the module's dtype before any call, and report the reason if one of them declines."""
        try:
            for check in checks:
                check()
            _check_dtype(next(module.parameters()))
        except Declined as declined:
            self.report(declined.reason)


def reported(fast_path: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Return `fast_path(module, ...)`, and tell the module's patch whether it ran."""
    if torch.compiler.is_compiling() or (state := installed_state(module)) is None:
        raise bypass()
    try:
        result = fast_path(module, *args, **kwargs)
    except Declined as declined:
        state.report(declined.reason)
        raise
    state.report(None)
    return result


def _check_dtype(x: Tensor, warns: bool = True) -> None:
    if x.device.type not in ("cpu", "cuda") or x.dtype not in runtime.KERNEL_TYPES:
        raise decline("whisper_types", x.dtype, x.device.type, warns=warns)


def check_input(x: Tensor, warns: bool = True) -> None:
    if mode := why_no_custom_kernel(x):
        raise decline("whisper_mode", mode, warns=warns)
    _check_dtype(x, warns)
    if torch.is_autocast_enabled(x.device.type):
        raise decline("autocast", warns=warns)


def run_engine(
    owner: nn.Module, module: nn.Module, build: Callable[[], Any], x: Tensor, call: Callable[[Any], Any],
    *, speculate: bool = False, key: tuple[object, ...] = (),
) -> Any:  # fmt: skip
    """Return `call(engine)`. `build` makes the engine from `module`, and `owner` caches it for x's device and dtype.

    `key` adds anything else that the engine depends on. Inference mode is turned off, because buffers that were
    allocated in it could not be written outside it.
    """
    torch_internals.check_no_global_hooks()
    state, device = state_of(owner), torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
    with state.lock, device, torch.inference_mode(False), torch.no_grad():
        key = (x.device, x.dtype, *key)
        return state.run(module, key, build, call, speculate=lambda _, guards: speculate and guards.storage_unchanged())


def encoding_once(transcribe: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a transcription in which each window is encoded only once, since the weights do not change meanwhile.

    Both libraries encode a window again to detect its language, for each higher temperature, and to time its words.
    """
    context = copy_context()  # a copied context needs no reset, which Ctrl-C could interrupt
    context.run(_encoded.set, {})
    return context.run(transcribe, *args, **kwargs)


def already_encoded(module: nn.Module, mel: Tensor) -> Tensor | None:
    if not isinstance(mel, Tensor) or module not in (known := _encoded.get() or {}) or torch.is_grad_enabled():
        return None
    last, features = known[module]
    return features if (last.device, last.dtype) == (mel.device, mel.dtype) and torch.equal(last, mel) else None


def encode(module: nn.Module, layers: Callable[[Any], EncoderLayers], mel: Tensor) -> Tensor:
    """Return the features [clips, positions, width]. In training and other special modes, decline with no warning."""
    if not isinstance(mel, Tensor) or mel.ndim != 3:
        raise decline("encoder_axes", warns=False)
    if is_recorded([mel]) or (torch.is_grad_enabled() and is_recorded(list(module.parameters()))):
        raise decline("encoder_gradients", warns=False)
    check_input(mel, warns=False)  # the decoding loop gives that warning
    if (mel.is_cuda and torch.cuda.is_current_stream_capturing()) or torch_internals.is_replica(module):
        raise decline("encoder_enclosed", warns=False)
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
    """Install `forward(encoder, ...)` on the encoder at `path` in the model, if the encoder's class is `stock`."""
    encoder, label, fallback = model.get_submodule(path), f"{name}.{path}".lstrip("."), "Whisper's own encoder runs"
    if original_class(encoder) is not stock:
        patch.skipped[label] = Reason("other_encoder", (type(encoder).__name__,)).message
        return
    state, owners = WhisperState(encoder, label, patch, label, fallback), weakref.WeakSet([model, encoder])
    state.predict(encoder, lambda: layers(encoder))

    def free_if_moved(moved: nn.Module) -> None:
        """Free the engines after a move, so that moving a model off a GPU frees that GPU's memory at once."""
        for each in map(state_of, owners):
            if each.engine and each.engine.graphs.device != next(moved.parameters()).device:
                each.clear()

    cls = fast_path_class(encoder, {"forward": functools.partial(reported, forward)}, fallback)
    torch_internals.call_after_move(cls, free_if_moved)
    state.install(cls)
