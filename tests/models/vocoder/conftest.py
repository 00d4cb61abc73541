import pytest
import torch

from workbench import runtime
from workbench.models.vocoder import engine


@pytest.fixture(autouse=True)
def _no_gradients(request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    if runtime.why_no_kernel(torch.device(device), torch.float32):
        pytest.skip("needs Triton")
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The engine of each call that one has completed."""
    engines, call = [], engine.Engine.__call__

    def counted(self, inputs):
        result = call(self, inputs)
        engines.append(self)
        return result

    monkeypatch.setattr(engine.Engine, "__call__", counted)
    return engines
