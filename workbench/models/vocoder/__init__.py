"""Runs a whole vocoder from its captured graph, for every call where that is certain to be the same."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ... import runtime
from ...kernels._common.torch_internals import global_hook, parametrization_cache
from ...kernels._common.torch_modes import needs_plain_operators, watched
from ...patch import Patch
from .._common.class_swap import move, stand_in, stock_class
from .._common.engine_cache import Kept, kept, release
from .._common.guards import Snapshot, weight_norms
from ..snake import fusion_of
from ..snake.structure import Unsure
from .engine import Engine
from .tracer import capture

_MOST_CAPTURES = 6  # after edits, by calls in a row. A capture takes longer than many calls


def _autocast() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


class _Capture:
    def __init__(self, module: nn.Module) -> None:
        self.snapshot = Snapshot(module)
        self.normed = [(part, hook) for part in module.modules() for hook in weight_norms(part)]
        self.engine: Engine | str  # or why there is none
        try:
            self.engine = Engine(capture(module))
        except Unsure as doubt:
            self.engine = str(doubt)

    def is_current(self, module: nn.Module) -> bool:
        return self.snapshot.holds(module) and (isinstance(self.engine, str) or self.engine.is_current())

    def attempt(self, x: Tensor) -> Tensor | str | None:
        engine = self.engine
        if isinstance(engine, str):
            return engine
        if torch.is_grad_enabled() and watched(engine.tensors):
            return None
        if reason := engine.why_not(x):
            return reason
        y = runtime.on_backend(None, x.device, x.dtype, lambda chosen: None if chosen == "torch" else engine(x))
        for part, hook in self.normed:  # a stock call leaves weights with no history, which deepcopy needs
            if getattr(vars(part).get(hook.name), "grad_fn", None):
                hook(part, None)
        return y


def _is_stale(held: Kept, module: nn.Module) -> bool:
    """`held.engine` has a capture for each autocast state, since a forward may branch on it."""
    return not all(found.is_current(module) for found in (held.engine or {}).values())


def _why_not_here(x: Tensor) -> str | None:
    if reason := global_hook() or parametrization_cache():
        return reason
    if x.is_cuda and (torch.version.hip or not torch.backends.cudnn.enabled or runtime.under_zluda(x.device)):
        return "on a GPU, channels-last convolutions are known to be faster only with NVIDIA's cuDNN"
    return None


def _run(module: nn.Module, x: Tensor) -> Tensor | str | None:
    """The result, or a reason to leave the call to the module. None is for where nobody would expect otherwise."""
    if needs_plain_operators(x) or watched([x]) or runtime.why_no_kernel(x.device, x.dtype):
        return None
    if getattr(module, "_is_replica", False) or watched([next(module.parameters(), None)]):
        return None
    if reason := _why_not_here(x):
        return reason
    held = kept(module)
    if held.rebuilds > _MOST_CAPTURES:
        return "it is edited or moved before every call"

    # Looking for changes is a good part of a short call, so the GPU starts first. Its result counts if there are none.
    autocast = _autocast()
    found, early = (held.engine or {}).get(autocast), None
    if x.is_cuda and found and isinstance(found.engine, Engine) and found.engine.is_in_place():
        with contextlib.suppress(RuntimeError):  # if the error is not a change's fault, it comes again below
            early = found.attempt(x)
    if found and found.is_current(module):
        held.rebuilds = 0
        return found.attempt(x) if early is None else early
    found = early = None  # their memory goes first
    with held.lock:  # another thread may have captured it while this one waited, so look again
        if held.engine is None or _is_stale(held, module):  # a move has already released it
            held.engine = None
            held.rebuilds += 1
        if held.rebuilds > _MOST_CAPTURES:
            return _run(module, x)
        captures = held.engine or {}
        found = captures.get(autocast) or _Capture(module)
        held.engine = captures | {autocast: found}
    return found.attempt(x)


def _whole_class(current: type, stock: Any) -> Any:
    class Whole(stock):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            ours = type(self) is Whole and not Whole._undone and not torch.compiler.is_compiling()
            if ours and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                result = _run(self, args[0])
                if isinstance(result, Tensor):
                    return result
                if result:
                    runtime.say_once(f"{stock.__name__} runs layer by layer: {result}")
            return super().__call__(*args, **kwargs)

        def _apply(self, *args: Any, **kwargs: Any) -> Any:
            """Moving a model off a card should free the card."""
            result = super()._apply(*args, **kwargs)
            if _is_stale(kept(self), self):
                release(self)
            return result

    Whole._kept = weakref.WeakKeyDictionary()
    return stand_in(Whole, current)


def _is_vocoder(module: nn.Module) -> bool:
    """Whether it upsamples, and is made of convolutions and fused activations alone."""
    parts = list(module.modules())
    layers = [part for part in parts if isinstance(part, nn.Conv1d | nn.ConvTranspose1d) or fusion_of(part)]
    return (
        any(isinstance(layer, nn.ConvTranspose1d) for layer in layers)
        and any(map(fusion_of, layers))
        and set(module.parameters()) <= {parameter for layer in layers for parameter in layer.parameters()}
    )


def run_vocoders_whole(model: nn.Module, patch: Patch) -> None:
    """Take the largest vocoders that can be captured. Of those that hold none, report the outermost."""
    covered: set[nn.Module] = set()
    refused: dict[str, str] = {}
    for name, module in list(model.named_modules()):
        if module in covered or not _is_vocoder(module):
            continue
        outer = [path for path in refused if not path or name.startswith(f"{path}.")]
        try:
            capture(module)
            whole = _whole_class(type(module), stock_class(module))
        except Exception as doubt:  # whatever an odd module makes go wrong is a reason to leave it alone
            if not outer:
                refused[name] = str(doubt) if isinstance(doubt, Unsure) else runtime.describe(doubt)
            continue
        patch._way_back.callback(whole._kept.clear)
        move(module, whole, name, patch)
        covered.update(module.modules())
        refused = {path: why for path, why in refused.items() if path not in outer}
    for name, why in refused.items():
        patch.skipped.setdefault(name, f"its activations are fused, but it runs layer by layer: {why}")
