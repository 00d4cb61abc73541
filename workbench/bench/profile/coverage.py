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
from ...models.vocoder.summary import unfused_layers

_FUSED, _TRACED = "taken: one fused kernel", "taken: in the traced graph"
_DECODER, _ENCODER = "taken in decode and transcribe", "taken: Whisper's fast encoder"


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


def _unfused(model: nn.Module) -> set[str]:
    """The layers that its traced graphs leave to PyTorch."""
    found = set()
    for name, module in model.named_modules():
        for graph in graphs_of(module) if "_fast_path" in vars(type(module)) else ():
            for layer, with_children in unfused_layers(graph).items():
                path = f"{name}.{layer}".strip(".")
                found |= (
                    {each for each, _ in module.get_submodule(layer).named_modules(prefix=path)}
                    if with_children
                    else {path}
                )
    return found


class Coverage:
    def __init__(self, model: nn.Module, device: torch.device, call: Callable[[nn.Module], object]) -> None:
        """`call` runs a model. A vocoder has to be traced before we know what is taken of it."""
        self._device, self._unfused = device, set[str]()
        self._taken, self._skipped = _swapped(model), dict[str, str]()
        self.accelerated, self._possible = bool(self._taken), dict[str, str]()
        try:
            with accelerate(clone := clone_module(model, lambda _, tensor: tensor)) as patch:
                self._possible = _swapped(clone)
                if _TRACED in self._possible.values():
                    with warnings.catch_warnings(action="ignore"), runtime.warnings_not_counted():
                        for _ in range(2):  # the first call may only fill a cache of the model's
                            if not any(map(graphs_of, clone.modules())):
                                call(clone)
                self._skipped, self._unfused = patch.skipped, _unfused(clone)
        except Exception as error:  # a scripted module cannot be cloned
            self._skipped = {"": f"it cannot be examined ({runtime.describe(error)})"}
        self._taken = self._taken or self._possible
        self.activations = {name for name, how in (self._possible | self._taken).items() if how == _FUSED}

    def note(self, name: str, declined: Mapping[str, str]) -> tuple[bool, str]:
        """Whether the layer is taken, and how or why not. `declined` has the fast paths that fell back in this call."""
        if name in self._unfused:
            return False, "left: the traced graph runs it in PyTorch"
        for parent in ancestors(name):
            if parent in declined:
                return False, f"left in this call: {declined[parent]}"
            if self._taken.get(parent) == _ENCODER and self._device.type != "cuda":
                return False, "left: Whisper's encoder gains only on a GPU"
            if parent in self._taken and self._device.type not in ("cpu", "cuda"):
                return False, f"left: there are no kernels for {self._device.type}"
            if self._taken.get(parent) == _TRACED and parent in self._skipped:
                return False, f"left: {self._skipped[parent]}"
            if parent in self._taken:
                return True, self._taken[parent]
            if parent in self._possible:
                return False, "left: it was accelerated with graphs=False, or only in part"
            if parent in self._skipped:
                return False, f"left: {self._skipped[parent]}"
        return False, "left: it is not a Snake, and not in a convolutional network or a Whisper"
