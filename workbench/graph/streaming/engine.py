"""Runs a stream's graph. A push is short, so reading all the weights for a checksum would double its time on a CPU."""

from collections.abc import Sequence
from typing import Any

from ...kernels.checksum import Checksum
from ..engine import Engine
from ..ir import versions_of
from .state import Pool


class StreamEngine(Engine):
    """Checks the weights' versions and a sample of their values in every call, and all their values when a clip starts."""

    def __init__(self, pool: Pool, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool, self._moves, self._versions, self._values = pool, pool.moves, list[int](), object()
        self._whole_checksum = self._checksum
        self._checksum = Checksum(self._sources, self.device, self._whole_checksum.backend, sampled=True)

    def _forget_weights(self) -> None:
        self._was_unchanged, self._prepared_from = False, self._prepared_from and object()

    def _prepare_weights(self) -> None:
        super()._prepare_weights()
        self._values = self._all_values()

    def _all_values(self) -> object:
        if self.frozen:
            return None
        self._whole_checksum.start()
        return self._whole_checksum.result()

    def run(self, inputs: Sequence[Any], *, starts_clip: bool) -> Any:
        versions = versions_of(self._sources)
        if versions != self._versions or (starts_clip and self._all_values() != self._values):
            self._versions = versions
            self._forget_weights()
        if self._moves != self._pool.moves:
            self._moves = self._pool.moves
            with self.graphs.exclusive():
                self.graphs.clear()
        return self(inputs)[0]
