"""The package as it is installed outside a clone: from a wheel, and from a git address."""

import json
import shutil
import subprocess
import sys

import pytest

import workbench
from tests.conftest import ROOT
from tests.helpers import missing, need
from workbench.cli import lab


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Of the files as they are now, committed or not. The dependencies are those of this environment."""
    need("hatchling"), need("av"), need("jupyterlab")
    if not shutil.which("git"):
        missing("there is no git on PATH")
    folder = tmp_path_factory.mktemp("installed")
    for name in ("workbench", "data", "notebooks"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")

    def pip(command, *arguments):
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], cwd=folder, check=True)

    for command in ("init -q", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -qm all"):
        subprocess.run(["git", *command.split()], cwd=folder / "source", check=True)
    pip("wheel", "./source")
    pip("install", "--no-compile", "--target", "wheel", *folder.glob("*.whl"))
    pip("install", "--no-compile", "--target", "git", f"git+{(folder / 'source').as_uri()}")
    return folder


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_both_ways_install_the_same_files_and_all_of_them(installed):
    found = files(installed / "git/workbench")
    assert found == files(installed / "wheel/workbench")
    expected = files(installed / "source/workbench")
    for name in ("data", "notebooks"):
        expected |= {name / path: data for path, data in files(installed / "source" / name).items()}
    assert found == expected
    assert (installed / "wheel/bin/workbench").exists()
    assert (installed / f"wheel/workbench-{workbench.__version__}.dist-info").exists()


def test_the_commands_work_from_the_wheel(installed, python, tmp_path, tiny):
    script = """
        import sys
        from unittest import mock

        import workbench
        from workbench.cli import main

        print(workbench.__file__)
        with mock.patch("jupyterlab.labapp.LabApp") as app, mock.patch.dict("os.environ", HOME=".", USERPROFILE="."):
            assert main(["lab"]) == 0  # test_lab.py starts the real one
        print(app.initialize_server.call_args)
        assert main(["doctor", "--timeout", "200"]) == 0
        assert main("align workbench-notebooks/data/speech.wav --model tiny --language en".split()) == 0
        assert main("bench align --quick --device cpu --output report.json".split()) == 0
    """
    printed = python(script, path=installed / "wheel", PYTHONDONTWRITEBYTECODE="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert str(installed / "wheel/workbench/__init__.py") in printed
    assert f"root_dir={tmp_path / 'workbench-notebooks'}" in printed
    assert "22 words of speech.txt, 0 not placed" in printed
    (case,) = json.loads((tmp_path / "report.json").read_bytes())["cases"]
    assert list(case["timings"]) == ["Whisper", "with no text", "workbench", "encoder"]
    assert len(list(tmp_path.glob("workbench-notebooks/*.ipynb"))) == len(list(ROOT.glob("notebooks/*.ipynb")))


def test_lab_never_overwrites_an_edit_and_brings_back_what_is_gone(tmp_path, capsys):
    lab._prepare(tmp_path)
    before = files(tmp_path)
    for name in ("00_start.ipynb", "data/speech.txt"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "03_fusion.ipynb").unlink()
    lab._prepare(tmp_path)
    after = files(tmp_path)
    assert {str(name.as_posix()): data for name, data in after.items() - before.items()} == dict.fromkeys(
        ["00_start.ipynb", "data/speech.txt"], b"mine"
    )
    assert after.keys() == before.keys()
    assert "kept your 00_start.ipynb;" in capsys.readouterr().out
