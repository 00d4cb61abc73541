"""Finds which layers `accelerate` speeds up, and why it skips the others, by accelerating a clone of the model."""

import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ... import runtime
from ...graph.module_state import clone_module, is_scripted, replacement_of
from ...graph.summary import unfused_layers
from ...models import accelerate
from ...models.state import installed_state
from ...models.vocoder.network import Network, label_of
from ...reasons import Reason

_FUSED, _TRACED = "covered: one fused kernel", "covered: in the traced graph"
_DECODER, _ENCODER = "covered in decode and transcribe", "covered: Whisper's fast encoder"


def ancestors(name: str) -> Iterator[str]:
    """Yield a dotted name, then each of its ancestors' names, ending with "" for the model itself.

    >>> list(ancestors("ups.0"))
    ['ups.0', 'ups', '']
    """
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _fast_paths(model: nn.Module) -> dict[str, str]:
    """Return the note for each module that has a fast path, by its name."""

    def note(module: nn.Module) -> str:
        if (state := installed_state(module)).activation or isinstance(state, Network):
            return _FUSED if state.activation else _TRACED
        return _ENCODER if "forward" in vars(type(module)) else _DECODER

    fast = [(name, part) for name, part in model.named_modules() if installed_state(part) and not replacement_of(part)]
    return {name: note(part) for name, part in fast}


def _in_graphs(model: nn.Module) -> dict[str, bool]:
    """Map each layer in the model's traced graphs to whether it runs on our kernels."""
    found: dict[str, bool] = {}
    for name, module in model.named_modules():  # the outer graphs come first, and they are the ones that run
        networks = [state, *state.trainers.values()] if isinstance(state := installed_state(module), Network) else []
        for graph in [graph for network in networks for graph in network.graphs]:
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
        """Accelerate a clone, and run its method through `call`, as only tracing shows which layers are fused."""
        self._device, self._model, self._in_graphs = device, model, dict[str, bool]()
        self._installed, self._skipped = _fast_paths(model), dict[str, object]()
        self.replaced = {name for name, part in model.named_modules() if replacement_of(part)}
        self.accelerated, self._possible = bool(self._installed), dict[str, str]()
        try:
            with accelerate(clone := clone_module(model)) as patch:
                self._possible = _fast_paths(clone)
                if _TRACED in self._possible.values():
                    with warnings.catch_warnings(action="ignore"), runtime.warnings_not_counted():
                        call(clone)
                        if Reason("next_call", warns=False) in patch._notes.values():
                            call(clone)
                notes = {
                    name: patch._notes.get(label_of(name, "__call__" if name else method)) for name in self._possible
                }
                self._skipped = {name: note for name, note in notes.items() if note} | dict(patch.skipped)
                self._in_graphs = _in_graphs(clone)
        except Exception as error:
            has_script = any(map(is_scripted, model.modules()))
            cause = "a TorchScript module cannot be cloned" if has_script else runtime.describe(error)
            self._skipped = {"": Reason("not_examined", (cause,))}
        self._installed = self._installed or self._possible
        self.activations = {name for name, how in (self._possible | self._installed).items() if how == _FUSED}

    def runs_in_a_graph(self, name: str) -> bool:
        return self.accelerated and any(parent in self._in_graphs for parent in ancestors(name))

    def note(self, name: str, declined: Mapping[str, Reason]) -> tuple[bool, str]:
        """Return whether the layer is accelerated, and how or why not. `declined` has this call's fallbacks."""
        if any(parent in self.replaced for parent in ancestors(name)):
            return False, "replaced: it calls your function"
        for parent in ancestors(name):
            how = self._installed.get(parent)
            if parent in declined and declined[parent].warns:
                return False, f"left in this call: {declined[parent]}"
            if how and self._device.type not in ("cpu", "cuda"):
                return _left(Reason("other_device_type", (self._device.type,)))
            if how == _TRACED and name in self._in_graphs:
                return (True, how) if self._in_graphs[name] else _left(Reason("unfused"))
            if how == _ENCODER and isinstance(self._model.get_submodule(name), nn.Conv1d):
                return _left(Reason("encoder_convolutions"))
            if how and how != _TRACED and parent not in declined and parent not in self._skipped:
                return True, how
            if not how and parent in self._possible:
                return _left(Reason("partly_accelerated"))
            if parent in self._skipped and parent not in self._in_graphs:
                return _left(self._skipped[parent])
            if parent in declined:
                return False, f"left in this call: {declined[parent]}"
        return _left(Reason("outside"))


def _left(reason: object) -> tuple[bool, str]:
    return False, f"left: {reason}"
