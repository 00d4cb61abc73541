"""Gives a graph PyTorch's two spectral norms as a pure function, and keeps `layer.weight` right under the hooks."""

import copy
import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from ...kernels._common import torch_internals
from ...kernels.weight_norm import reference


def spectral_norm(weight: Tensor, u: Tensor, v: Tensor, iterations: int, v_first: bool, epsilon: float) -> Tensor:
    """Return the weight over its largest singular value. The tracer sees this as one operation.

    It leaves u and v as they are. So `iterations` includes those of the layer's earlier calls in the same graph.
    """
    if has_torch_function((weight,)):
        return handle_torch_function(spectral_norm, (weight,), weight, u, v, iterations, v_first, epsilon)
    return reference.spectral_norms([(weight, u, v)], iterations, v_first, epsilon)[0].normalised


class _Normaliser:
    """Stands for one layer's spectral norm in a trace. `settings` is its hook or its parametrization."""

    def __init__(self, settings: Any, u: Tensor, v: Tensor, is_training: bool, v_first: bool) -> None:
        self._settings, self._vectors, self._v_first = settings, (u, v), v_first
        self._each_call, self._iterations = settings.n_power_iterations * is_training, 0

    def __call__(self, weight: Tensor) -> Tensor:
        self._iterations += self._each_call
        axis, rest = self._settings.dim, (*self._vectors, self._iterations, self._v_first, self._settings.eps)
        return spectral_norm(weight.movedim(axis, 0), *rest).movedim(0, axis) if axis else spectral_norm(weight, *rest)

    def for_hook(self, layer: nn.Module, do_power_iteration: bool) -> Tensor:
        return self(getattr(layer, f"{self._settings.name}_orig"))


def forward_without_state(clone: nn.Module) -> Callable[..., Any]:
    """Make a clone's spectral norm call `spectral_norm`, and return the `forward` to trace."""
    for key, hook in list((hooks := vars(clone)[torch_internals.PRE_HOOKS]).items()):
        if type(hook) is torch_internals.SpectralNorm:
            u, v = (getattr(clone, f"{hook.name}_{name}") for name in "uv")
            hooks[key] = copy.copy(hook)
            hooks[key].compute_weight = _Normaliser(hook, u, v, clone.training, True).for_hook
    vectors = torch_internals.spectral_norm_vectors(clone)
    return _Normaliser(clone, *vectors, clone.training, False) if vectors else clone.forward


class _LazyWeight(Tensor):
    """Is computed from its layer's parameters, with gradients, whenever it is used."""

    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_internals.map_tensors(lambda x: x.compute() if type(x) is cls else x, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.compute().detach()


class HookedWeights:
    """Sets `layer.weight` for the older weight norm and spectral norm, whose hooks a graph does not call."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._weights = []
        for part in modules:
            for hook in torch_internals.norm_hooks(part):
                tensors = SimpleNamespace(
                    **vars(part)[torch_internals.PARAMETERS], **vars(part)[torch_internals.BUFFERS]
                )
                weight, iterates = torch.empty(0).as_subclass(_LazyWeight), [False] * hasattr(hook, "eps")
                weight.compute = functools.partial(hook.compute_weight, tensors, *iterates)
                self._weights.append((vars(part), hook.name, weight))

    def install(self) -> None:
        """Call it after each run of a graph, since a call of the layer itself stores an ordinary tensor again."""
        for state, name, weight in self._weights:
            if state.get(name) is not weight:
                state[name] = weight
