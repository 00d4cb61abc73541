"""Which layers `accelerate` takes, and why it leaves the others. It is tried on a copy that shares the weights."""

import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ... import runtime
from ...models import accelerate
from ...models._common.class_swap import clone_module, original_class
from ...models.snake import fused_snake_of
from ...models.vocoder.fast_path import graphs_of
from ...models.vocoder.status import NEXT_CALL, label_of
from ...models.vocoder.summary import unfused_layers

_FUSED, _TRACED = "taken: one fused kernel", "taken: in the traced graph"
_DECODER, _ENCODER = "taken in decode and transcribe", "taken: Whisper's fast encoder"
_NO_KERNEL = "left: the traced graph runs it in PyTorch"
_OUTSIDE = "left: it is not a Snake, and not in a network that is mostly 1-D convolutions or in a Whisper"


def ancestors(name: str) -> Iterator[str]:
    """A dotted name, then those of its parents, down to the model's.

    >>> list(ancestors("ups.0"))
    ['ups.0', 'ups', '']
    """
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _how(module: nn.Module) -> str:
    """By the method that its swapped class overrides."""
    if "__call__" in (methods := vars(type(module))) or "_fast_path" in methods:
        return _FUSED if fused_snake_of(module) else _TRACED
    return _ENCODER if "forward" in methods else _DECODER


def _swapped(model: nn.Module) -> dict[str, str]:
    return {name: _how(part) for name, part in model.named_modules() if original_class(part) is not type(part)}


def _in_graphs(model: nn.Module) -> dict[str, bool]:
    """The layers that its traced graphs run, each with whether that is on our kernels."""
    found: dict[str, bool] = {}
    for name, module in model.named_modules():  # the outer graphs come first, and they are the ones that run
        for graph in graphs_of(module) if "_fast_path" in vars(type(module)) else ():
            layers = dict.fromkeys(("", *graph.modules), True)
            for layer, with_children in unfused_layers(graph).items():
                parts = module.get_submodule(layer).named_modules(prefix=layer)
                layers |= {path: False for path, _ in parts if with_children or path == layer}
            found = {f"{name}.{layer}".strip("."): fused for layer, fused in layers.items()} | found
    return found


class Coverage:
    def __init__(
        self, model: nn.Module, device: torch.device, method: str, call: Callable[[nn.Module], object]
    ) -> None:
        """`call` runs that method of a model. A vocoder has to be traced before we know what is taken of it."""
        self._device, self._model, self._in_graphs = device, model, dict[str, bool]()
        self._taken, self._skipped = _swapped(model), dict[str, str]()
        self.accelerated, self._possible = bool(self._taken), dict[str, str]()
        try:
            with accelerate(clone := clone_module(model, lambda _, tensor: tensor)) as patch:
                self._possible = _swapped(clone)
                if _TRACED in self._possible.values():
                    with warnings.catch_warnings(action="ignore"), runtime.warnings_not_counted():
                        call(clone)
                        if NEXT_CALL in patch._notes.values():
                            call(clone)
                notes = {
                    name: patch._notes.get(label_of(name, "__call__" if name else method)) for name in self._possible
                }
                self._skipped = {name: note for name, note in notes.items() if note} | patch.skipped
                self._in_graphs = _in_graphs(clone)
        except Exception as error:  # a scripted module cannot be cloned
            self._skipped = {"": f"it cannot be examined ({runtime.describe(error)})"}
        self._taken = self._taken or self._possible
        self.activations = {name for name, how in (self._possible | self._taken).items() if how == _FUSED}

    def note(self, name: str, declined: Mapping[str, str]) -> tuple[bool, str]:
        """Whether the layer is taken, and how or why not. `declined` has the fast paths that fell back in this call."""
        for parent in ancestors(name):
            how = self._taken.get(parent)
            if declined.get(parent):
                return False, f"left in this call: {declined[parent]}"
            if how and self._device.type not in ("cpu", "cuda"):
                return False, f"left: there are no kernels for {self._device.type}"
            if how == _TRACED and name in self._in_graphs:
                return (True, how) if self._in_graphs[name] else (False, _NO_KERNEL)
            if how == _ENCODER and isinstance(self._model.get_submodule(name), nn.Conv1d):
                return False, "left: Whisper's fast encoder runs its two convolutions in PyTorch"
            if how and how != _TRACED and parent not in declined and parent not in self._skipped:
                return True, how
            if not how and parent in self._possible:
                return False, "left: it was accelerated with graphs=False, or only in part; accelerate all of it"
            if parent in self._skipped and parent not in self._in_graphs:
                return False, f"left: {self._skipped[parent]}"
            if parent in declined:
                return False, "left in this call: its fast path does not serve this kind of call"
        return False, _OUTSIDE
