import gc
import hashlib
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import workbench as wb
from tests.helpers import missing
from tests.interpreter import hasten
from workbench import runtime
from workbench.bench.baselines import start_numba_threads
from workbench.kernels import tuned
from workbench.kernels.snake import op

ROOT = Path(__file__).parent.parent
GPU = torch.cuda.is_available()
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
_tests = itertools.count()
DEVICES = ["cpu", "cuda"] if GPU else ["cpu"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12 if INTERPRETING else 40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
start_numba_threads()  # or tests that use Whisper's DTW as an oracle would undo OMP_NUM_THREADS for all later ones
if INTERPRETING:
    hasten()


class Where(NamedTuple):
    backend: str
    device: str


def _places():
    if INTERPRETING:
        return [Where("triton", "cpu")]
    on_gpu = [Where("torch", "cuda")] if GPU else []
    if GPU and runtime.import_problem("triton") is None:
        on_gpu.append(Where("triton", "cuda"))
    return [Where("torch", "cpu"), Where("numba", "cpu"), *on_gpu]


def pytest_generate_tests(metafunc):
    """`where` is each back end that can run in this process. test_triton_without_gpu.py starts the interpreter's."""
    if "where" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("backends")
        places = [place for place in _places() if only is None or place.backend in only.args]
        cases = [pytest.param(place, id="-".join(place)) for place in places]
        metafunc.parametrize("where", cases or [pytest.param(None, marks=pytest.mark.skip("needs Triton and a GPU"))])


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Keeps the garbage collector from searching the libraries' million objects again in every full collection."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their frozen objects as leaks


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(runtime, "_warned", set())
    monkeypatch.setattr(runtime, "_failed", {})
    monkeypatch.setattr("workbench.graph.replay.can_fuse", lambda graphs: False)  # it would start a compiler's process
    monkeypatch.setattr("workbench.models.vocoder.training.MIN_MULTIPLY_ADDS", {"cpu": 0, "cuda": 0})  # for tiny models
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or it would hide our errors in whole models


@pytest.fixture(autouse=True)
def tuning_file(monkeypatch, tmp_path_factory):
    """No test reads or writes the developer's own tuned configs."""
    path = tmp_path_factory.getbasetemp() / "tuning" / f"{next(_tests)}.json"
    monkeypatch.setattr(tuned, "path", lambda: path)
    tuned.configs_of.cache_clear()
    return path


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and returns what it printed. A fallback is an error there too."""

    def run(script, *, path=ROOT, **variables):
        file = tmp_path / "script.py"
        file.write_text(textwrap.dedent(script), encoding="utf-8")
        search = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
        defaults = {"PYTHONPATH": search, "PYTHONWARNINGS": "error:workbench:RuntimeWarning"}
        environment = {k: v for k, v in (os.environ | defaults | variables).items() if v is not None}
        done = subprocess.run([sys.executable, file], env=environment, cwd=tmp_path, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return (done.stdout + done.stderr).decode()

    return run


@pytest.fixture
def matmul_tf32():
    """Sets the matmul's flag, through the API that this torch prefers."""
    flags = torch.backends.cuda.matmul
    name = "fp32_precision" if hasattr(flags, "fp32_precision") else "allow_tf32"
    before = getattr(flags, name)
    yield lambda allowed: setattr(flags, name, allowed if name == "allow_tf32" else ("ieee", "tf32")[allowed])
    setattr(flags, name, before)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The config of each call that has reached a kernel."""
    calls, bind = [], op._bind

    def counted(*arguments):
        launch, config = bind(*arguments), arguments[-1]
        return lambda *tensors: calls.append(config) or launch(*tensors)

    monkeypatch.setattr(op, "_bind", counted)
    return calls


@pytest.fixture
def zluda():
    """The simulated ZLUDA: on the real GPU if there is one, and else on a fake card."""
    with wb.compat.simulate_zluda():
        yield


def _remembering(encode, shared):
    """Wrap the aligner's `encode`, so that Whisper's own encoder runs once for each input to the `shared` model.

    Many tests align the same sound. Any other model, and an encoder that a test has patched or hooked, always runs.
    """
    outputs, stock = {}, type(shared.encoder)

    def remembered(model, mels):
        is_patched = type(model.encoder) is not stock or "forward" in vars(model.encoder)
        if model is not shared or is_patched or model.encoder._forward_hooks or model.device.type != "cpu":
            return encode(model, mels)
        key = hashlib.sha256(mels.contiguous().numpy()).digest()
        outputs[key] = outputs.pop(key) if key in outputs else encode(model, mels)
        if len(outputs) > 64:  # 150 MB
            del outputs[next(iter(outputs))]
        return outputs[key].clone()

    return remembered


@pytest.fixture(scope="session")
def tiny():
    """The real whisper-tiny, on the GPU if there is one. Tests that change it take a copy."""
    from workbench.alignment.core import encoder, token_aligner

    try:
        model = wb.load_whisper("tiny")
    except OSError as error:
        missing(str(error))
    encode = _remembering(encoder.encode, model)
    with mock.patch.object(encoder, "encode", encode), mock.patch.object(token_aligner, "encode", encode):
        yield model


@pytest.fixture
def break_kernels(monkeypatch):
    """`break_kernels(fails)` keeps Triton from building each launch for which `fails(launch)` is true.

    It returns two lists that grow: the launches that were refused, and the names of the kernels that were built.
    """
    from workbench.kernels._common import launch
    from workbench.kernels.conv import gpu

    def install(fails):
        def load(self, device):
            if fails(self):
                refused.append(self)
                raise RuntimeError("out of resource: shared memory")
            built.append(self.kernel.__name__)
            return real(self, device)

        refused, built = [], []
        for module, name in ((launch, "_loaded"), (launch, "_failures"), (gpu, "_tilings")):
            monkeypatch.setattr(module, name, {})
        monkeypatch.setattr(launch.Launch, "_load", load)
        return refused, built

    real = launch.Launch._load
    return install
