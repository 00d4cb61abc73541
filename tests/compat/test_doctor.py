"""`diagnose`, `workbench doctor` and `workbench run`."""

import functools
import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

import workbench as wb
from tests.conftest import GPU, ROOT
from tests.helpers import need
from workbench import cli, runtime
from workbench.compat import doctor, findings, probe_runner, probes
from workbench.kernels import dtw

pytestmark = pytest.mark.filterwarnings("ignore:workbench. too late")


def statuses(found, device):
    return {finding.probe: finding.status for finding in found if finding.device == device}


@pytest.fixture
def at_start_up(tmp_path, monkeypatch):
    """Has every new Python process run some code first."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(code))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))

    return install


def test_the_command_finds_this_machine_sound_and_keeps_secrets(monkeypatch, capsys):
    private = {"LOGNAME": "ada_l", "HF_TOKEN": "hf_0123456789", "UNRELATED": "my_project"}
    for name, value in {**private, "ROCM_PATH": "/srv/people/7/rocm", "HIP_PATH": r"D:\ada_l\hf_0123456789"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os.path, "expanduser", lambda path: "/srv/people/7")
    assert cli.main(["doctor", "--json", "--full", "--timeout", "200"]) == 0
    report = json.loads(printed := capsys.readouterr().out)
    assert not any(secret in printed for secret in [*private.values(), "UNRELATED", "HF_TOKEN", os.environ["PATH"]])
    assert (report["variables"]["ROCM_PATH"], report["variables"]["HIP_PATH"]) == ("~/rocm", r"D:\<user>\<secret>")
    assert (report["format"], report["version"], report["platform"]) == (
        "workbench-doctor",
        1,
        "cuda" if GPU else "cpu",
    )
    assert report["versions"]["torch"] == torch.__version__
    rows = {(row["device"], row["probe"]): row for row in report["findings"]}
    everywhere = {(device, probe) for device in report["devices"] for probe in probes.PROBES}
    assert set(rows) == everywhere - {("cuda:0", "torch.distributed")}
    assert [rows["cpu", name]["backend"] for name in findings.KERNELS] == ["numba"] * 5
    if GPU and not runtime.import_problem("triton"):
        assert {rows["cuda:0", name]["backend"] for name in findings.KERNELS} == {"triton"}
        assert {row["status"] for (device, _), row in rows.items() if device == "cuda:0"} == {"ok"}


@pytest.mark.usefixtures("zluda")
def test_under_zluda_each_failure_names_its_remedy_and_the_remedies_work():
    report = wb.compat.diagnose()
    failed = [finding for finding in report.findings if finding.status == "failed"]
    assert (report.platform, report.simulated, report.ok) == ("zluda", True, False)
    assert {finding.device for finding in failed} == {"cuda:0"}
    expected = {"product with bias", "convolution", "FFT", "STFT", "top-k", "TorchScript"}
    expected |= {f"{kind} attention" for kind in ("flash", "efficient", "cuDNN")}
    assert {finding.probe for finding in failed} - {"alias_free_snake"} == expected
    for shown in (str(report), report._repr_html_()):
        assert all(text in shown for text in ("[ZLUDA]", "CUFFT_NOT_SUPPORTED", "Apply fft_on_cpu", "simulated"))

    remedies = " ".join(finding.remedy for finding in failed)
    unnamed = [fix.name for fix in wb.compat.workarounds("zluda") if f" {fix.name}" not in remedies]
    with wb.compat.apply("zluda", skip=unnamed, quiet=True):
        cured = wb.compat.diagnose()
    assert cured.ok, cured
    assert all(statuses(cured.findings, "cuda:0")[probe] == "ok" for probe in expected)


def test_a_crash_a_hang_and_a_wrong_result_are_findings_and_the_rest_still_run(at_start_up, monkeypatch):
    at_start_up("""
        import os, time, torch
        def flood(*arguments, **named):
            while True:
                print("FATAL: again")
        real = torch.fft.irfft
        torch.fft.irfft = lambda x: real(x) * (1 + (x.dtype == torch.complex64))
        torch.Tensor.topk = lambda *arguments: print("last <words>", flush=True) or os.abort()
        torch.stft = flood
    """)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = probe_runner.run_probes(["top-k", "FFT", "STFT", "arithmetic"], timeout=3).findings
    assert statuses(found, "cpu") == {"top-k": "crashed", "FFT": "wrong", "STFT": "timed out", "arithmetic": "ok"}
    assert found[0].detail.endswith("after: last <words>")
    assert "no answer in 3 s" in found[2].detail
    assert "--timeout" in found[2].remedy
    assert all(finding.remedy for finding in found[:3])
    report = doctor.Report("cpu", False, "", {"cpu": "<b>"}, {}, {}, [], found)
    assert "last &lt;words&gt;" in report._repr_html_()
    assert "cpu: &lt;b&gt;" in report._repr_html_()


def test_a_driver_that_crashes_leaves_the_cpu_to_probe(at_start_up):
    at_start_up("import os, torch; torch.cuda.is_available = os.abort")
    found = probe_runner.run_probes(["arithmetic"]).findings
    assert [finding[:3] for finding in found] == [("", "list the devices", "crashed"), ("cpu", "arithmetic", "ok")]


def test_a_torch_that_does_not_import_is_a_finding(at_start_up, capsys):
    at_start_up("import sys; sys.modules['torch'] = None")
    assert cli.main(["doctor"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("import torch CRASHED", "ModuleNotFoundError", "Install torch"))


def test_on_real_zluda_the_kernel_that_resets_drivers_is_not_launched(at_start_up):
    at_start_up(f"import sys; sys.path.append({str(ROOT)!r}); import workbench as wb; wb.compat.simulate_zluda()")
    on_card = probe_runner.run_probes(["efficient attention"]).findings[1]
    assert (on_card.status, on_card.remedy) == ("skipped", "Apply efficient_attention_off.")


@pytest.mark.parametrize("path", [r"C:\Users\Ada Lovelace\x.dll", "/home/ada/x.so", "/Users/ada/x", "//ada:pw@host/x"])
def test_no_persons_folder_or_login_is_left_in_a_message(path):
    assert "ada" not in doctor.redact(f"cannot open 'file:{path}'").lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor", "--timeout", "nan"], "timeout must be a positive number"),
        (["doctor", "--skip", "cudnn_off"], "--skip needs --profile"),
        (["run"], "name a script"),
        (["run", "nowhere.py"], "there is no file nowhere.py"),
        (["run", "--skip", "cudnn_off,typo", __file__], "no workaround 'typo'"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err


SCRIPT = """
import atexit, os, pickle, sys, neighbour
class Kept: pass
atexit.register(lambda: print(len(pickle.dumps(Kept())) > 0))
print(__name__, __file__, sys.argv, sys.path[0], input(), "\\N{GREEK SMALL LETTER ALPHA}")
print(os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK"), file=open("seen", "w"))
{ending}
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('why')", "1 / 0", "def ("])
def test_run_does_what_python_does_with_the_workarounds_in_force(ending, tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/neighbour.py").touch()
    (tmp_path / "my code/main.py").write_text(SCRIPT.replace("{ending}", ending))

    def run(*before):
        command = [sys.executable, *before, "my code/main.py", "--profile", "x y", "--", "-h", "-m"]
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, input="typed", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr.split("  applied mps_fallback\n")[-1]

    assert run() == run("-m", "workbench", "run", "--profile", "mps")
    assert ending == "def (" or (tmp_path / "seen").read_text() == "1\n"


def test_run_takes_a_module(tmp_path):
    command = [sys.executable, "-m", "workbench", "run", "--profile", "mps", "-m", "json.tool", "--compact"]
    assert subprocess.check_output(command, cwd=ROOT, input="[1,  2]", text=True) == "[1,2]\n"


def test_a_torch_built_without_distributed_is_reported(monkeypatch):
    assert probes.run("torch.distributed", "cpu").status == "ok"
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    finding = findings.with_remedy(probes.run("torch.distributed", "cpu"), "rocm", [])
    assert (finding.status, "built without torch.distributed" in finding.detail) == ("failed", True)
    assert "torch.distributed.is_available()" in finding.remedy


@pytest.mark.parametrize(("probe", "library"), [("arithmetic", "cuBLAS"), ("convolution", "cuBLAS"), ("FFT", "cuFFT")])
def test_under_zluda_a_library_that_was_not_injected_is_named_and_not_the_driver(probe, library):
    remedy = findings.with_remedy(findings.Finding("cuda:0", probe, "failed"), "zluda", ["cudnn_off"]).remedy
    assert (f"NVIDIA's {library}" in remedy, "driver" in remedy) == (True, False)


@pytest.mark.usefixtures("zluda")
@pytest.mark.parametrize("kind", ["flash", "efficient", "cuDNN"])
def test_attention_with_no_kernel_left_is_a_failure(kind):
    with wb.compat.apply("zluda", skip="math_attention_on", quiet=True):
        finding = findings.with_remedy(probes.run(f"{kind} attention", "cuda:0"), "zluda", [])
    assert (finding.status, finding.remedy.split()[:2]) == ("failed", ["Apply", "math_attention_on"])
    with wb.compat.apply("zluda", quiet=True):
        assert probes.run(f"{kind} attention", "cuda:0").status == "ok"


def test_a_kernels_row_names_the_back_end_that_served_it(device, monkeypatch):
    def fail(*arguments):
        raise runtime.KernelError("it is too large")

    def row(name):
        finding = findings.with_remedy(probes.run(name, device), device, [])
        return finding.status, finding.backend, "too large" in finding.detail, "install" in finding.remedy

    fastest = runtime.select_backend(None, torch.device(device), torch.float32)
    assert row("linear") == ("ok", fastest, False, False)
    monkeypatch.setattr("workbench.kernels.median.KERNEL.module", fail)
    assert row("median_filter") == ("fallback", "torch", True, False)
    assert row("snake") == ("ok", fastest, False, False)
    monkeypatch.setattr("workbench.kernels.linear.max_kernel_rows", lambda *given: 0)
    assert row("linear") == ("ok", "torch", False, False)


@pytest.mark.usefixtures("zluda")
def test_a_dtw_whose_kernel_fails_on_a_gpu_runs_on_the_cpu_and_its_row_says_so(monkeypatch):
    def module(backend):
        if backend == "triton":
            raise runtime.KernelError("it is too large")
        return real(backend)

    need("triton")
    real = dtw.KERNEL.module
    monkeypatch.setattr(dtw.KERNEL, "module", module)
    finding = probes.run("dtw", "cuda:0")
    assert (finding.status, finding.backend, "too large" in finding.detail) == ("fallback", "numba on the CPU", True)


@pytest.mark.parametrize("compiles", [True, False])
def test_torch_compiles_row_says_whether_the_code_was_compiled(compiles, monkeypatch):
    compile = functools.partial(torch.compile, backend="eager")
    monkeypatch.setattr(torch, "compile", compile if compiles else lambda function: function)
    finding = probes.run("torch.compile", "cpu")
    assert (finding.status, "ran uncompiled" in finding.detail) == ("ok", not compiles)
