"""The older `weight_norm` recomputes `layer.weight` in every call. A graph does not call the layer, so this does it."""

import torch
from torch import nn

from ...kernels._common import torch_internals


class WeightNorms:
    def __init__(self, module: nn.Module) -> None:
        self._hooks = [(part, hook) for part in module.modules() for hook in torch_internals.weight_norm_hooks(part)]

    @torch.no_grad()
    def update(self) -> None:
        """Call it whenever the weights may have changed."""
        for part, hook in self._hooks:
            hook(part, None)

    def detach(self) -> None:
        """Like an eager call without gradients, it leaves no weight with a history, which `deepcopy` would refuse."""
        for part, hook in self._hooks:
            if getattr(weight := vars(part).get(hook.name), "grad_fn", None):
                vars(part)[hook.name] = weight.detach()  # type: ignore[union-attr]
