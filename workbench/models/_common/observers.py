"""Fast paths run no module hooks, so `wb.profile` registers here to learn which layer they are working on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn


class Observer(Protocol):
    def fast_path(self, module: nn.Module) -> AbstractContextManager[object]:
        """Encloses a module's fast path, which may raise Unsupported."""

    def step(self, weights: Sequence[Tensor], signals: list[Tensor]) -> AbstractContextManager[object]:
        """Encloses a step of a traced graph, for the layer that owns `weights`. Its outputs join `signals`."""


observers: list[Observer] = []
