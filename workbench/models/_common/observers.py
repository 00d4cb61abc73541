"""Fast paths run no module hooks, so `wb.profile` registers here to learn which layer they are working on."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn


class Observer(Protocol):
    def fast_path(self, module: nn.Module) -> AbstractContextManager[object]:
        """Encloses a module's fast path, which may raise Unsupported."""

    def step(self, layer: str, moved: list[object]) -> AbstractContextManager[object]:
        """Encloses a node of a traced graph. `layer` is a path in the traced module. The node fills `moved`."""


observers: list[Observer] = []
