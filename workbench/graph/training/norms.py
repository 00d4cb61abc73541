"""Gives a graph PyTorch's two spectral norms as a pure function, and keeps `layer.weight` right under the hooks."""

import copy
from collections.abc import Callable, Iterable
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from ...kernels._common import torch_internals
from ...kernels.weight_norm import reference

_NO_GRADIENT = (
    "an accelerated module keeps no gradient of `weight` under the older weight norm or spectral norm. Use that of its "
    "parameters, such as weight_v or weight_orig, or accelerate with graphs=False"
)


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

    hook: Any
    stores: tuple[dict[str, Any], ...]  # the layer's parameters and buffers. The layer itself would make a cycle

    def compute(self) -> Tensor:
        layer = SimpleNamespace(**self.stores[0], **self.stores[1])
        return self.hook.compute_weight(layer, *[False] * (type(self.hook) is torch_internals.SpectralNorm))

    def sources(self) -> list[Tensor]:
        """Return g and v, whose gradients give its own."""
        found = [self.stores[0].get(f"{self.hook.name}_{name}") for name in "gv"]
        if found[0] is None or not found[0].all():
            raise RuntimeError(_NO_GRADIENT)
        return found  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.retain_grad, Tensor.register_hook):
            raise RuntimeError(_NO_GRADIENT)
        if func is torch.autograd.grad and any(type(each) is cls for each in args[1]):
            return _gradients(*args, **kwargs)
        args, kwargs = torch_internals.map_tensors(lambda x: x.compute() if type(x) is cls else x, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.compute().detach()


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """Do `torch.autograd.grad` for inputs among which is a weight, as an adaptive weight for the GAN loss needs."""
    sources = [each.sources() if type(each) is _LazyWeight else [each] for each in inputs]
    found = iter(torch.autograd.grad(outputs, [each for part in sources for each in part], **options))

    def gradient(weight: Any, tensors: list[Tensor], first: Any, dv: Any = None) -> Tensor | None:
        """dv is the part across v, times g / ‖v‖, and the gradient of g is the length of the part along v."""
        if dv is None:
            return first
        g, v = tensors if options.get("create_graph") else map(Tensor.detach, tensors)
        norm = torch.norm_except_dim(v, 2, weight.hook.dim)
        return dv * (norm / g) + first * (v / norm)

    return tuple(gradient(x, part, *islice(found, len(part))) for x, part in zip(inputs, sources, strict=True))


class HookedWeights:
    """Sets `layer.weight` for the older weight norm and spectral norm, whose hooks a graph does not call."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._weights = []
        for part in modules:
            for hook in torch_internals.norm_hooks(part):
                weight, state = torch.empty(0).as_subclass(_LazyWeight), vars(part)
                weight.hook, weight.stores = hook, (state[torch_internals.PARAMETERS], state[torch_internals.BUFFERS])
                self._weights.append((state, hook.name, weight))

    def install(self) -> None:
        """Call it after each run of a graph, since a call of the layer itself stores an ordinary tensor again."""
        for state, name, weight in self._weights:
            if state.get(name) is not weight:
                state[name] = weight
