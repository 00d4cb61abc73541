"""The `run` script, on a stand-in project whose packages are wheels made here. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.conftest import ROOT

BACKEND = """
import shutil
def build_editable(folder, *more, **named):
    return shutil.copy("wheels/workbench-1-py3-none-any.whl", folder).replace("\\\\", "/").rpartition("/")[2]
"""
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "workbench"
version = "1"
optional-dependencies.tvm = ["apache-tvm"]
[tool.workbench]
test-if-available = ["not-for-this-python", "onnxruntime"]
test-without-dependencies = ["bigvgan==1"]
"""
TWO_CORES = """
import tests.parallel
tests.parallel.BYTES_PER_WORKER = 1
def pytest_xdist_auto_num_workers():
    return 2
"""
COUNT_WORKERS = """
import os
def test():
    assert int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) == {0}
    assert os.environ.get("OMP_NUM_THREADS") == ("1" if {0} else None)
"""
ECHO = "import sys, torch; print('started', __package__, *sys.argv[1:], 'with torch', torch.version); sys.exit(3)"


def wheel(project, name, version, files, *requirements):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: test"]
    files = files | {
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {each}" for each in requirements]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(project / "wheels" / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "my project"
    (project / "wheels").mkdir(parents=True)
    shutil.copy(ROOT / "run", project)
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text(PROJECT)
    wheel(project, "workbench", 1, {"workbench/__main__.py": ECHO}, "torch>=2.7", "helper", "pytest; extra == 'test'")
    wheel(project, "triton", 3, {"triton.py": "build = 'NVIDIA'"})
    wheel(project, "triton_rocm", 3, {"triton.py": "build = 'ROCm'"})
    wheel(project, "pytest", 1, {"pytest/__main__.py": ECHO})
    wheel(project, "bigvgan", 1, {"bigvgan.py": ""}, "not-to-be-had")
    wheel(project, "helper", 1, {"helper.py": ""}, "triton")
    wheel(project, "helper", 2, {"helper.py": ""}, "torch>=2.9")
    for version in ("2.6", "2.7+zluda", "2.9"):
        wheel(project, "torch", version, {"torch.py": f"version = {version!r}"})
    return project


def call(project, *command):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "PYTHON"))}
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": (project / "wheels").as_uri(), "PIP_CONFIG_FILE": os.devnull}
    done = subprocess.run(command, env=inherited | offline, cwd=project.parent, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run(project, *arguments):
    return call(project, sys.executable, project / "run", *arguments)


def test_it_installs_once_and_again_only_when_something_changed(project):
    status, printed = run(project, "lab", "--port", "9")
    assert status == 3, printed
    assert "run: installing" in printed
    assert "going on without apache-tvm" in printed
    assert "started workbench lab --port 9 with torch 2.9" in printed
    assert "installing" not in run(project, "lab")[1]
    assert shutil.which("pip", path=project / ".venv" / ("Scripts" if os.name == "nt" else "bin"))

    wheel(project, "apache_tvm", 1, {"tvm.py": ""})
    wheel(project, "onnxruntime", 1, {"onnxruntime.py": ""})
    options = "--nbval-lax --nbval-current-env -p tests.parallel -nauto --dist=loadscope -k x"
    assert f"started pytest {options}" in run(project, "test", "-k", "x")[1]
    assert all(list(project.glob(f".venv/**/{name}.py")) for name in ("bigvgan", "tvm", "onnxruntime"))
    assert "installing" not in run(project, "test")[1] + run(project, "lab")[1]

    (project / "pyproject.toml").write_text(PROJECT + "# edited\n")
    assert "run: installing" in run(project, "lab")[1]


def test_an_interrupted_install_is_repaired(project):
    away = (project / "wheels/pytest-1-py3-none-any.whl").rename(project / "away")
    assert run(project, "lab")[0] == 3
    status, printed = run(project, "test")
    assert status == 1
    assert "run: pip failed" in printed

    # As if pip had been killed half-way through torch: its metadata is there, and its files are not.
    info = next(project.glob(".venv/**/torch-*.dist-info"))
    for path in (info / "RECORD", info / "INSTALLER", info.with_name("torch.py")):
        path.unlink()
    away.rename(project / "wheels/pytest-1-py3-none-any.whl")
    assert "with torch 2.9" in run(project, "test")[1]


@pytest.mark.parametrize(
    ("version", "expected"), [("2.7+zluda", "with torch 2.7+zluda"), ("2.6", "needs 2.7 or later")]
)
def test_an_existing_environment_keeps_its_torch_and_triton(project, version, expected):
    venv.create(theirs := project.parent / "theirs", with_pip=True, symlinks=os.name != "nt")
    python = theirs / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    assert call(project, python, "-m", "pip", "install", f"torch==={version}", "triton_rocm")[0] == 0
    assert expected in run(project, "lab", "--python", os.path.relpath(python, project.parent))[1]
    assert [path.name for path in theirs.glob("**/torch-*")] == [f"torch-{version}.dist-info"]
    assert call(project, python, "-c", "import triton; print(triton.build)")[1].strip() == "ROCm"
    assert bool(list(theirs.glob("**/helper.py"))) == (version != "2.6")
    assert not (project / ".venv").exists()


@pytest.mark.parametrize(
    ("arguments", "workers"), [("", 2), ("-n 0", 0), ("--pdb", 0), ("-s", 0), ("test_one.py", 0), ("-n 3", 3)]
)
def test_the_tests_use_every_core_unless_one_process_is_wanted(tmp_path, arguments, workers):
    """On a machine that seems to have two cores and ample memory. Each worker has one thread."""
    (tmp_path / "conftest.py").write_text(TWO_CORES)
    for name in ("test_one.py", "test_two.py"):
        (tmp_path / name).write_text(COUNT_WORKERS.format(workers))
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "OMP_"))}
    variables = inherited | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = f"-m pytest -p xdist.plugin -p tests.parallel -nauto --dist=loadscope {arguments}".split()
    done = subprocess.run([sys.executable, *command], env=variables, cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_a_wrong_python_is_named(project):
    status, printed = run(project, "lab", "--python", "nowhere")
    assert status == 1
    assert "nowhere is not a working Python" in printed
    assert "Traceback" not in printed
