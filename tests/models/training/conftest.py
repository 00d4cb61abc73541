import pytest

from tests.conftest import DEVICES, INTERPRETING
from workbench import runtime


@pytest.fixture(params=["cpu"] if INTERPRETING else DEVICES)
def device(request, monkeypatch):
    """In Triton's interpreter, a model on the CPU trains as it would on a GPU, but for the CUDA graphs."""
    if INTERPRETING:
        monkeypatch.setattr(runtime, "_FASTEST", {"cpu": "triton"})
        monkeypatch.setattr(runtime, "why_no_kernel", lambda device, dtype: None)
    return request.param
