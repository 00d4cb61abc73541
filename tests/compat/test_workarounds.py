"""The workarounds that the simulated ZLUDA has no failure for. Each is tried without and with."""

import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import missing, need
from workbench import runtime
from workbench.compat import environment, libraries

pytestmark = pytest.mark.filterwarnings("ignore:workbench. too late")


def only(*names, profile="zluda"):
    others = [fix.name for fix in wb.compat.workarounds(profile) if fix.name not in names]
    return wb.compat.apply(profile, skip=others, quiet=True)


POSIX = {
    "/usr/bin": False,
    "/opt/rocm/bin": True,
    "": False,
    "/opt/rocm-6.2.4/llvm/bin/": True,
    "/opt/rocm/hip/bin": True,
    "/home/me/procmail/bin": False,
    "/home/rocm/.local/bin": False,
    "/home/me/venv-rocm/bin": False,
    "/srv/ship;yard/bin": False,
    "/srv/my hip sdk/bin": True,
}
WINDOWS = {
    r"C:\Windows\System32": False,
    r"C:\Program Files\AMD\ROCm\6.2\bin": True,
    '"c:\\program files\\amd\\rocm\\5.7\\BIN\\"': True,
    r"D:\ZLUDA-windows-rocm6-amd64": False,
    r"C:\Program Files\AMD\ROCm\6.2\zluda": False,
    r'"D:\a;rocm\bin"': False,
    r"K:\HIP713\bin": True,
    r"K:\Chip\bin": False,
    "": False,
}


@given(data=st.data())
@pytest.mark.parametrize(("entries", "separator"), [(POSIX, ":"), (WINDOWS, ";")], ids=["posix", "windows"])
def test_only_rocms_folders_are_found_on_path(entries, separator, data):
    order = data.draw(st.permutations(list(entries)))
    variables = {"PATH": separator.join(order), "HIP_PATH": "K:\\HIP713\\", "HIP_HOME": "/srv/my hip sdk"}
    found = environment.split_path(variables | {"ROCM_PATH": "/usr"}, windows=separator == ";")
    assert found == [(entry, entries[entry]) for entry in order]


def test_an_environment_that_is_named_rocm_stays_on_path(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/conda/envs/rocm")
    assert environment.split_path({"PATH": "/conda/envs/rocm/bin"}, windows=False) == [("/conda/envs/rocm/bin", False)]


@pytest.mark.skipif(os.name == "nt", reason="the programs are shell scripts")
def test_hide_rocm_hides_it_from_torch_and_keeps_the_rest(tmp_path, monkeypatch):
    from torch.utils import cpp_extension

    (compiler := tmp_path / "rocm/bin/hipcc").parent.mkdir(parents=True)
    compiler.touch(0o755)
    rest = os.environ["PATH"]
    kept = {"HIP_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "0", "HIP_PATH": "/sdk"}
    hidden = dict.fromkeys(["ROCM_HOME", "ROCM_PATH", "HIP_HOME", "ROCM_VERSION"], str(tmp_path / "rocm"))
    for name, value in {**kept, **hidden, "PATH": f"{compiler.parent}:{rest}"}.items():
        monkeypatch.setenv(name, value)
    assert cpp_extension._find_rocm_home() == str(tmp_path / "rocm")
    with only("hide_rocm") as patch:
        assert cpp_extension._find_rocm_home() != str(tmp_path / "rocm")
        assert os.environ["PATH"] == rest
        assert {name: os.environ[name] for name in {*kept, *hidden} & set(os.environ)} == kept
        assert "cpp_extension is imported" in patch.late["hide_rocm"]


@pytest.mark.parametrize(
    ("profile", "name", "variable", "value"),
    [
        ("zluda", "compiler_log", "ZLUDA_COMGR_LOG_LEVEL", "1"),
        ("rocm", "miopen_fast_search", "MIOPEN_FIND_MODE", "2"),
        ("rocm", "experimental_attention", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1"),
        ("mps", "mps_fallback", "PYTORCH_ENABLE_MPS_FALLBACK", "1"),
    ],
)
def test_a_variable_is_set_unless_a_person_has_set_it(profile, name, variable, value, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    with only(name, profile=profile):
        assert os.environ[variable] == value
    monkeypatch.setenv(variable, "theirs")
    with only(name, profile=profile) as patch:
        assert (os.environ[variable], patch.changed) == ("theirs", [])


@pytest.mark.parametrize(("content", "is_real"), [(b"NVIDIA", True), (b"reads ZLUDA_NVRTC_LIB", False)])
def test_real_nvrtc_never_points_zluda_at_itself(content, is_real, tmp_path, monkeypatch):
    (library := tmp_path / "lib/nvrtc64_112_0.dll").parent.mkdir()
    library.write_bytes(content)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    with only("real_nvrtc"):
        assert os.environ.get("ZLUDA_NVRTC_LIB") == (str(library) if is_real else None)


def test_compile_errors_off_runs_the_code_uncompiled_in_every_thread():
    def broken(graph, examples):
        raise RuntimeError("Cannot find a working triton installation")

    def work():
        torch.compiler.reset()
        return torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1)).item()

    with pytest.raises(RuntimeError, match="working triton"):
        work()
    with only("compile_errors_off"), ThreadPoolExecutor(1) as pool:
        assert work() == pool.submit(work).result() == 2


def test_ddp_optimiser_off():
    from torch._dynamo.utils import get_optimize_ddp_mode

    assert get_optimize_ddp_mode() == "ddp_optimizer"
    with only("ddp_optimiser_off"):
        assert get_optimize_ddp_mode() == "no_optimization"


@pytest.mark.parametrize(("card", "expected"), [("RX 6800", False), ("RX Vega", False), ("RX 7900 XTX", True)])
@pytest.mark.usefixtures("zluda")
def test_bfloat16_off_before_rdna3(card, expected):
    torch.cuda.get_device_name = lambda device=None: f"AMD Radeon {card} [ZLUDA]"  # the simulation puts it back
    assert torch.cuda.is_bf16_supported()
    with only("bfloat16_off"):
        assert torch.cuda.is_bf16_supported() is expected


def test_pinned_memory_off_reaches_a_data_loaders_batches():
    from torch.utils.data._utils.pin_memory import pin_memory

    x = torch.ones(3)
    with only("pinned_memory_off"):
        assert pin_memory({"batch": [x]})["batch"][0] is x


def test_onnx_on_cpu():
    onnx = pytest.importorskip("onnxruntime")  # it has no wheel for the newest Python
    model = need("onnxruntime.datasets").get_example("sigmoid.onnx")
    wanted = {
        "providers": ["CUDAExecutionProvider", "CPUExecutionProvider"],
        "provider_options": [{"device_id": 0}, {}],
    }
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        onnx.InferenceSession(model, **wanted)
    with only("onnx_on_cpu"), warnings.catch_warnings(action="error"):
        sessions = [
            onnx.InferenceSession(model, **wanted),
            onnx.InferenceSession(model, None, [("CUDAExecutionProvider", {})]),
        ]
    x = torch.randn(3, 4, 5)
    for session in sessions:
        torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), x.sigmoid())


@pytest.fixture
def hip(zluda, monkeypatch):
    """Triton's AMD back end as on Windows: a stand-in, as it cannot start without the card."""
    if runtime.import_problem("triton"):
        pytest.skip("Triton is not installed")
    import triton.backends

    properties = SimpleNamespace(get_device_properties=lambda device: {"mem_bus_width": 0, "warpSize": 32})
    driver = SimpleNamespace(get_current_stream=lambda device: 4096 + device, utils=properties)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.backends.backends["amd"].driver, "is_active", lambda: True)
    return driver


@pytest.mark.usefixtures("zluda")
def test_tritons_workarounds_leave_any_other_back_end_alone():
    with only("triton_architecture", "hip_stream", "triton_bus_width") as patch:
        assert patch.changed == []


@pytest.mark.parametrize("theirs", [None, "gfx1031"])
def test_triton_architecture(theirs, hip, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=8))
    if theirs:
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", theirs)
    with only("triton_architecture"):
        found = torch.cuda.get_device_properties(0)
        assert os.environ["TRITON_OVERRIDE_ARCH"] == found.gcnArchName == (theirs or "gfx1030")
        assert found.major == 8
    assert not hasattr(torch.cuda.get_device_properties(0), "gcnArchName")


def test_triton_bus_width(hip):
    with only("triton_bus_width"):
        assert hip.utils.get_device_properties(0) == {"mem_bus_width": 128, "warpSize": 32}
    assert hip.utils.get_device_properties(0)["mem_bus_width"] == 0


def test_hip_stream_asks_zluda_for_the_stream_behind_its_own(hip, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        missing("there is no C compiler")
    (source := tmp_path / "zluda.c").write_text("""
        struct answer { int status; unsigned long long handle; };
        struct answer zluda_get_hip_object(unsigned long long own, int kind) {
            return (struct answer){kind != 1 || own == 4097, own << 32};
        }
    """)
    monkeypatch.setattr(libraries, "_ZLUDA", str(tmp_path / "zluda.so"))
    with only("hip_stream") as patch:
        assert "has no zluda_get_hip_object" in patch.skipped["hip_stream"]
    subprocess.check_call(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "zluda.so"])
    with only("hip_stream"):
        assert hip.get_current_stream(0) == torch._C._cuda_getCurrentRawStream(0) == 4096 << 32
        with pytest.raises(RuntimeError, match="error 1 for the HIP stream of cuda:1"):
            hip.get_current_stream(1)
    assert hip.get_current_stream(0) == 4096


def test_spawned_processes_get_the_workarounds_before_their_top_level_and_load_torch_with_the_whole_path(
    python, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys; sys.addaudithook(lambda event, of: event == 'import' and of[0] == 'torch._C' "
        "and print('rocm' in os.environ['PATH'], end=' '))"
    )
    script = """
        import multiprocessing, os

        if __name__ == "__main__":
            os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
            os.environ["PATH"] += os.pathsep + "/opt/rocm/bin"
        import torch, workbench as wb

        if __name__ == "__main__":
            wanted = ["cudnn_off", "hide_rocm"]
            for more in ([], ["spawned_processes"]):
                others = [unit.name for unit in wb.compat.workarounds("zluda") if unit.name not in wanted + more]
                with wb.compat.apply("zluda", skip=others, quiet=True):
                    worker = multiprocessing.get_context("spawn").Process()
                    worker.start()
                    worker.join()
        else:
            print(torch.backends.cudnn.enabled, "rocm" in os.environ["PATH"], wb.compat.apply())
    """
    without, with_it = python(script).splitlines()  # ROCm on PATH as torch loads; cuDNN; ROCm on PATH afterwards
    assert without.endswith("False True False Nothing to do: the parent process has done it")
    assert with_it.endswith("True False False Nothing to do: the parent process has done it")
