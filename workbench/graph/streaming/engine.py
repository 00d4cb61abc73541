"""Runs a stream's graph. A call can be repeated, since it overwrites no state that it reads."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...kernels._common.torch_internals import version_of
from ...kernels.checksum import Checksum
from ..cuda_graphs import GraphCache
from ..engine import Engine
from ..ir import Graph, Subgraph
from ..program import Program, observer
from .pool import Pool
from .shapes import is_opaque
from .state import Step

_MAX_RECORDED_ELEMENTS = 1 << 19  # in the largest intermediate. In a longer call, Python takes little of the time


class PlainProgram(Program):
    """Runs the graph where no kernel can check the weights. All that depends on them is computed in every call."""

    def run(self, inputs: Sequence[Any], *, starts_clip: bool) -> list[Tensor]:
        return [each.clone() for each in self(inputs)]


class _RecordedProgram(Program):
    """Runs a short call that is away from its clips' ends from a Recording, once its shape has come before."""

    def __init__(self, graph: Subgraph, graphs: GraphCache, growth: float) -> None:
        super().__init__(graph)
        self._graphs, self._growth = graphs, growth

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        from .recording import Recording

        x, _, step = inputs
        if step != Step() or self._growth * x.numel() > _MAX_RECORDED_ELEMENTS or observer.get():
            return super().__call__(inputs)
        entry = self._graphs.get(x.shape, lambda: SimpleNamespace(is_new=True, recording=None))
        if entry.is_new:
            entry.is_new = False
            return super().__call__(inputs)
        if entry.recording:
            entry.recording.replay(inputs)
        else:
            entry.recording = Recording(super().__call__, inputs)
        return [each.clone() for each in entry.recording.outputs]


class StreamEngine(Engine):
    """Checks the weights' versions and a sample of their values in every call, and all their values when a clip starts.

    Reading all the weights twice would double the time of a push on a CPU.
    """

    def __init__(self, pool: Pool, graph: Graph, *args: Any, **kwargs: Any) -> None:
        super().__init__(graph, *args, **kwargs)
        self._pool, self._moves, self._values = pool, pool.moves, object()
        self._versioned = [each for each in self._sources if not each.is_inference()]
        self._versions, self._whole_checksum = list(map(version_of, self._versioned)), self._checksum
        self._checksum = Checksum(self._sources, self.device, self._whole_checksum.backend, sampled=True)
        if self._whole_checksum.backend == "numba" and self._fuses and not any(map(is_opaque, graph.calls)):
            self._direct = _RecordedProgram(self._folded, self.graphs, self._growth)

    def _prepare_weights(self) -> None:
        super()._prepare_weights()
        self._values = self._all_values()

    def _all_values(self) -> object:
        if self.frozen:
            return None
        self._whole_checksum.start()
        return self._whole_checksum.result()

    def run(self, inputs: Sequence[Any], *, starts_clip: bool) -> list[Tensor]:
        if self._moves != self._pool.moves:
            self._moves = self._pool.moves
            with self.graphs.exclusive():
                self.graphs.clear()
        outputs = self(inputs)  # before the checks, so that a GPU has work meanwhile
        versions = list(map(version_of, self._versioned))
        if versions == self._versions and not (starts_clip and self._all_values() != self._values):
            return outputs
        self._versions, self._was_unchanged, self._prepared_from = versions, False, object()
        return self(inputs)
