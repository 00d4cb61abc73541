from types import SimpleNamespace

import pytest
import torch

from tests.models.vocoder.small import SimulatedPool
from workbench import runtime
from workbench.graph import cuda_graphs, engine
from workbench.graph.passes import regions
from workbench.graph.tracing import recorder


def _device(request):
    if "where" in request.fixturenames:
        return request.getfixturevalue("where").device
    return request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"


@pytest.fixture(autouse=True)
def _no_gradients(request):
    if runtime.why_no_kernel(torch.device(_device(request)), torch.float32):
        pytest.skip("needs Triton")
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The engine of each call that one has completed."""
    engines, call = [], engine.Engine.__call__

    def counted(self, *given):
        result = call(self, *given)
        engines.append(self)
        return result

    monkeypatch.setattr(engine.Engine, "__call__", counted)
    return engines


@pytest.fixture
def replays(request, monkeypatch):
    """It grows with each replay of a graph."""
    if _device(request) == "cpu":
        create, run = cuda_graphs.GraphCache.__init__, recorder.Recorder._run

        def with_a_pool(self, *args, **kwargs):
            create(self, *args, **kwargs)
            self.pool = SimulatedPool()
            self._last_use = SimpleNamespace(
                wait=lambda stream: None, record=lambda stream=None: None, synchronize=list
            )

        def reporting_syncs(self, func, args, kwargs):
            self._syncs += func.__name__ in ("__bool__", "nonzero")
            return run(self, func, args, kwargs)

        monkeypatch.setattr(cuda_graphs.GraphCache, "__init__", with_a_pool)
        monkeypatch.setattr(recorder.Recorder, "_run", reporting_syncs)
    monkeypatch.setattr(regions, "MIN_NODES", 1)
    found, call = [], cuda_graphs.GraphedCall.__call__

    def counted(self, function):
        found.extend([self] * (self._graph is not None))
        return call(self, function)

    monkeypatch.setattr(cuda_graphs.GraphedCall, "__call__", counted)
    return found
