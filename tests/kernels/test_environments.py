"""Processes that are not like a developer's: forked, read-only, or missing a package."""

import os
import platform
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.helpers import assert_exact, exact, inputs, need

CHECK = """
import torch, workbench as wb
for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
    x, alpha = torch.randn(1, 2, 99, device=device), torch.ones(2, device=device)
    for _ in range(2):
        y = wb.alias_free_snake(x, alpha, log_scale=False)
        assert (y - wb.alias_free_snake(x.double(), alpha, log_scale=False)).abs().max() < 1e-5
"""
COMPILE = """
from workbench.bench.suites.snake import SnakeBenchmark
assert SnakeBenchmark("snake", (1, 2, 9), torch.float32, torch.device("cpu")).cross_compile({}, "H100").registers > 0
"""


def test_importing_loads_nothing_and_changes_nothing(python):
    script = """
        import os, sys
        before = dict(os.environ)
        import workbench as wb
        assert not {"torch", "triton", "numba", "numpy"} & set(sys.modules) and os.environ == before
        wb.compat.apply, wb.compat.diagnose
        assert "torch" not in sys.modules
        wb.accelerate, wb.snake, wb.alias_free_snake, wb.kaiser_sinc, wb.bench.compare, wb.dtw, wb.median_filter
        assert not {"numba", "matplotlib", "ipywidgets", "librosa", "IPython", "whisper", "av"} & set(sys.modules)
        assert "workbench.kernels._common.launch" not in sys.modules and not hasattr(wb, "nothing")
    """
    assert python(script) == ""


def test_the_first_use_may_be_inside_torch_compile(python):
    script = """
        import torch, workbench as wb
        function = torch.compile(lambda x: wb.snake(x, x[0, :, 0], log_scale=False), fullgraph=True, backend="eager")
        print(function(torch.ones(1, 1, 1)))
    """
    assert "1.7081" in python(script)


@pytest.mark.skipif(os.name == "nt", reason="its nvcc is a shell script")
def test_no_nvcc_is_needed(python, tmp_path):
    """The nvcc that would be found leaves a file behind. Triton starts from an empty cache, so it must compile."""
    need("triton")
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\ntouch {tmp_path / 'called'}\nexit 1\n")
    nvcc.chmod(0o755)
    script = f"{CHECK}{COMPILE}\nimport sys\nassert 'torch.utils.cpp_extension' not in sys.modules"
    search = f"{nvcc.parent}{os.pathsep}{os.environ['PATH']}"
    assert python(script, PATH=search, CUDA_HOME=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path / "cache")) == ""
    assert list(tmp_path.glob("cache/*/*.cubin"))
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(("package", "device"), [("numba", "cpu"), ("triton", "cuda")])
def test_without_a_package_the_reference_runs_and_says_why_once(python, package, device):
    """Without a GPU, the simulation supplies a "cuda" device."""
    script = f"""import sys; sys.modules[{package!r}] = None
import torch, workbench as wb
if {device!r} == "cuda" and not torch.cuda.is_available():
    wb.compat.simulate_zluda()
    torch.backends.cudnn.enabled = False
{CHECK}"""
    printed = python(script, PYTHONWARNINGS="always::RuntimeWarning")
    assert len(re.findall(rf"using plain PyTorch on {device}(:0)?: {package} cannot be imported", printed)) == 1


def test_a_read_only_install_and_home(python, tmp_path):
    """Permissions do not bind root, so a file stands where each cache's folder would go."""
    need("triton")
    copy = shutil.copytree(Path(wb.__file__).parent, tmp_path / "site/workbench", ignore=lambda *_: ["__pycache__"])
    for package in list(copy.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    variables = dict.fromkeys(["XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TRITON_HOME"])
    variables |= {"HOME": str(tmp_path / "home"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert python(f"{CHECK}{COMPILE}assert 'site' in wb.__file__", path=copy.parent, **variables) == ""


def test_numbas_cache_never_gives_one_signature_the_code_of_another(tmp_path, monkeypatch):
    """Two processes that compile at once can leave its files swapped."""
    monkeypatch.setattr(need("numba").config, "CACHE_DIR", str(tmp_path))

    def halve(x):
        return x / 2

    def results_and_hits():
        compiled = need("workbench.kernels._common.numba_utils").jit(halve)
        return compiled(3), compiled(2.5), compiled.stats.cache_hits.total()

    assert [results_and_hits(), results_and_hits()] == [(1.5, 1.25, 0), (1.5, 1.25, 2)]
    first, second = tmp_path.rglob("*.nbc")
    for file, code in [(first, second.read_bytes()), (second, first.read_bytes())]:
        file.write_bytes(code)
    assert [results_and_hits(), results_and_hits()] == [(1.5, 1.25, 0), (1.5, 1.25, 2)]
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes().replace(b"numba.core", b"numba.gone"))  # it names classes that do not exist
    assert [results_and_hits(), results_and_hits()] == [(1.5, 1.25, 0), (1.5, 1.25, 2)]


def test_numbas_cache_notices_an_upgrade_of_what_a_kernel_inlines(python, tmp_path):
    """Each round imports the package afresh, as a new process would. The kernel's own file never changes."""
    copy = shutil.copytree(Path(wb.__file__).parent, tmp_path / "site/workbench", ignore=lambda *_: ["__pycache__"])
    (copy / "kernels/example.py").write_text(
        "from ._common.numba_utils import jit, load\n"
        "from .instance_norm import BLOCK\n"
        "kernel = jit(lambda x: load(x, 0) * BLOCK)\n"
    )
    script = f"""
        import importlib, pathlib, sys, numpy

        def run_after(file, old, new):
            path = pathlib.Path({str(copy)!r}, "kernels", file)
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
            for name in [name for name in sys.modules if name.startswith("workbench")]:
                del sys.modules[name]
            kernel = importlib.import_module("workbench.kernels.example").kernel
            print(int(kernel(numpy.ones(1, "f4"))), kernel.stats.cache_hits.total())

        run_after("__init__.py", "", "")
        run_after("__init__.py", "", "")
        run_after("_common/numba_utils.py", "return array[index]", "return -array[index]")
        run_after("instance_norm/__init__.py", "BLOCK = 256", "BLOCK = 7")
    """
    printed = python(script, path=copy.parent, NUMBA_CACHE_DIR=str(tmp_path / "cache"), PYTHONDONTWRITEBYTECODE="1")
    assert printed.splitlines() == ["256 0", "256 1", "-256 0", "-7 0"]


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="these are x86's names")
@pytest.mark.parametrize(
    ("variables", "every_kernel"),
    [
        ("NUMBA_CPU_NAME=generic", False),
        *(
            pytest.param(each, True, marks=pytest.mark.matrix)
            for each in (
                "NUMBA_CPU_NAME=generic",
                "NUMBA_CPU_NAME=x86-64",
                "NUMBA_CPU_NAME=nocona",
                "NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=",
                "NUMBA_CPU_FEATURES=+f16c,-avx",
                "NUMBA_CPU_FEATURES=+f16c,-f16c",
                "NUMBA_ENABLE_AVX=0",
            )
        ),
    ],
)
def test_numba_may_compile_for_a_lesser_cpu_than_the_host(python, tmp_path, variables, every_kernel):
    script = f"""
        import torch, workbench as wb
        x, weight = torch.randn(2, 8, 99).half(), torch.randn(8, 8, 3).half()
        calls = [
            lambda x, **options: wb.snake(x, torch.ones(8), log_scale=True, **options),
            lambda x, **options: wb.conv1d(x, weight, activation="elu", **options),
            lambda x, **options: wb.linear(x[0].float(), x[1].half(), **options),
        ]
        for call in calls[: 3 if {every_kernel} else 1]:
            found, exact = call(x, backend="numba"), call(x.double(), backend="torch")
            assert (found - exact).norm() < 1e-3 * exact.norm()
    """
    assert python(script, NUMBA_CACHE_DIR=str(tmp_path), **dict(each.split("=") for each in variables.split())) == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_call_in_the_parent_and_then_in_forked_workers(python):
    script = """
        import torch, workbench as wb
        torch.set_num_threads(2)
        x, alpha = torch.randn(1, 4, 200_000), torch.ones(4)
        expected = wb.alias_free_snake(x, alpha, log_scale=False, backend="numba").numpy()

        def work(threads):
            torch.set_num_threads(threads[0])
            return bool((wb.alias_free_snake(x, alpha, log_scale=False, backend="numba").numpy() == expected).all())

        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        print(list(torch.utils.data.DataLoader([1, 2, 2, 1], collate_fn=work, **options)))
    """
    assert "[True, True, True, True]" in python(script)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_work_that_is_shared_between_threads_comes_out_whole():
    x, alpha, beta = inputs((5, 70, 1501))
    assert_exact(
        wb.alias_free_snake(x, alpha, beta, log_scale=True), exact(wb.alias_free_snake, x, alpha, beta, log_scale=True)
    )
    assert torch.equal(wb.median_filter(x, 7), wb.median_filter(x, 7, backend="torch"))
    assert [path.tolist() for path in wb.dtw(x)] == [path.tolist() for path in wb.dtw(x, backend="torch")]


@pytest.mark.usefixtures("two_threads")
def test_calls_from_several_threads_at_once(device):
    jobs = [inputs((1, 4, 100_000 + extra), device) for extra in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: wb.alias_free_snake(*job, log_scale=True), jobs))
    assert all(torch.equal(y, wb.alias_free_snake(*job, log_scale=True)) for y, job in zip(results, jobs, strict=True))
