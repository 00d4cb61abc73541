"""`wb.compat.apply`: what `auto` chooses, and that every way in has an exact way out."""

import itertools
import os
from multiprocessing import spawn
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.conftest import GPU
from workbench.compat import environment, machine, probe_runner, profiles, workaround
from workbench.compat.findings import Finding
from workbench.compat.machine import Machine

pytestmark = pytest.mark.filterwarnings("ignore:workbench. too late")
PROFILES = ("zluda", "rocm", "mps")


def everything():
    """Deeper than `settings`: each attribute of whatever a workaround touches."""
    owners = [torch, torch._C, torch.cuda, torch.jit, torch.fft, torch.Tensor, torch.backends.cuda]
    owners += [vars(type(torch.backends.cudnn))["enabled"], torch._C.ScriptFunction, torch._C.ScriptMethod]
    variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return wb.compat.settings(), variables, spawn.get_preparation_data, [dict(vars(owner)) for owner in owners]


@pytest.fixture
def before(monkeypatch):
    monkeypatch.setenv("ROCM_HOME", "/opt/rocm")
    monkeypatch.setenv("DISABLE_ADDMM_CUDA_LT", "0")
    monkeypatch.setenv("PATH", os.pathsep.join(["/opt/rocm/bin", os.environ["PATH"]]))
    wb.compat.apply("zluda", quiet=True).undo()  # what it imports adds attributes of its own
    yield everything()
    assert not workaround.active


@pytest.mark.parametrize("profile", PROFILES)
def test_a_named_profile_applies_anywhere_and_is_undone_exactly(profile, before, capsys):
    with wb.compat.apply(profile) as patch:
        assert wb.compat.settings() != before[0]
        assert {*patch.changed, *patch.skipped} == {fix.name for fix in wb.compat.workarounds(profile)}
    assert everything() == before
    patch.undo()
    assert everything() == before
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(name in printed.err for name in (*patch.changed, *patch.skipped))


def test_zluda_has_every_effect_of_the_pasted_script(before):
    with wb.compat.apply("zluda", quiet=True):
        assert "ROCM_HOME" not in os.environ
        assert "/opt/rocm/bin" not in os.environ["PATH"]
        assert os.environ["DISABLE_ADDMM_CUDA_LT"] == "1"
        assert torch._dynamo.config.suppress_errors
        flags = torch.backends.cuda
        assert flags.math_sdp_enabled()
        assert not any([torch.backends.cudnn.enabled, flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled()])


def test_undo_gives_back_a_persons_own_flags_and_not_the_defaults(before):
    with torch.backends.cudnn.flags(enabled=False), torch.nn.attention.sdpa_kernel([]):
        theirs = everything()
        with wb.compat.apply("zluda", quiet=True):
            torch.backends.cuda.enable_flash_sdp(True)
        assert everything() == theirs


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_overlap_and_are_undone_in_any_order(order, before):
    patches = [wb.compat.apply(name, quiet=True) for name in ("zluda", "zluda", "rocm")]
    assert patches[1].changed == []
    assert patches[2].skipped["cudnn_off"] == "in force already"
    for index in order:
        assert not torch.backends.cudnn.enabled
        patches[index].undo()
    assert "another patch" in patches[order[0]].lasting["cudnn_off"]
    assert everything() == before


def test_an_inner_patch_takes_away_only_what_it_added(before):
    with wb.compat.apply("zluda", skip=["cudnn_off"], quiet=True):
        outer = everything()
        with wb.compat.apply("zluda", quiet=True) as inner:
            assert (inner.changed, torch.backends.cudnn.enabled) == (["cudnn_off"], False)
        assert everything() == outer


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_half_way_leaves_nothing(error, before, monkeypatch):
    def half_done(patch, get_machine):
        environment.set_variable(patch, "HALF_DONE", "1")
        raise error

    fixes = list(profiles.PROFILES["zluda"])
    for place in range(0, len(fixes) + 1, 3):
        broken = workaround.Workaround("broken", "", "", half_done, None)
        monkeypatch.setitem(profiles.PROFILES, "zluda", (*fixes[:place], broken, *fixes[place:]))
        with pytest.raises(error):
            wb.compat.apply("zluda", quiet=True)
        assert everything() == before


def test_an_override_of_dynamos_that_was_made_meanwhile_does_not_outlast_undo(before):
    with wb.compat.apply("zluda", quiet=True), torch._dynamo.config.patch(suppress_errors=False):
        pass
    assert everything() == before


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_simulation_is_undone_exactly_too(order, before):
    patches = wb.compat.simulate_zluda(), wb.compat.apply("zluda", quiet=True)
    try:
        torch.fft.fft(torch.ones(4, device="cuda"))
    finally:
        for index in order:
            patches[index].undo()
    assert torch.cuda.is_bf16_supported is before[3][2]["is_bf16_supported"]
    assert everything()[:3] == before[:3]
    assert vars(torch._C.ScriptMethod)["__call__"] is before[3][-1]["__call__"]
    assert torch.cuda.get_device_name is before[3][2]["get_device_name"]


def test_skip_leaves_one_out(before):
    with wb.compat.apply("zluda", skip="cublaslt_off", quiet=True) as patch:
        assert (os.environ["DISABLE_ADDMM_CUDA_LT"], patch.skipped["cublaslt_off"]) == ("0", "left out as asked")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"profile": "cuda"}, "no profile 'cuda'; the profiles are zluda, rocm, mps"),
        ({"profile": None}, "no profile None"),
        ({"profile": "zluda", "skip": ["cudnn"]}, "no workaround 'cudnn' to skip; there are .*cudnn_off"),
    ],
)
def test_a_wrong_name_is_refused(arguments, message, before):
    with pytest.raises(ValueError, match=message):
        wb.compat.apply(**arguments)
    assert everything() == before


def test_on_a_healthy_machine_auto_changes_nothing_and_says_so(before, capsys):
    patch = wb.compat.apply()
    assert (patch.changed, everything()) == ([], before)
    assert f"Nothing to do: {torch.cuda.get_device_name() if GPU else 'PyTorch sees no GPU'}" in capsys.readouterr().err


def test_before_torch_is_imported_auto_leaves_it_so(python):
    script = "import sys, workbench as wb; wb.compat.apply(); assert 'torch' not in sys.modules"
    assert python(script, CUDA_VISIBLE_DEVICES="") == "workbench: Nothing to do: PyTorch sees no GPU\n"


@pytest.mark.parametrize(
    ("name", "hip", "mps", "expected"),
    [
        ("NVIDIA H100", None, False, ("cuda", None)),
        ("AMD Radeon RX 7900 XTX [ZLUDA]", None, False, ("zluda", "gfx1100")),
        ("AMD Radeon RX 6600 XT[ZLUDA]", "6.2", False, ("zluda", "gfx1032")),
        ("Intel(R) UHD Graphics [github.com/vosen/ZLUDA]", None, False, ("zluda", None)),
        ("AMD Instinct MI210", "6.2", False, ("rocm", "gfx90a")),
        (None, None, True, ("mps", None)),
        (None, "6.2", False, ("cpu", None)),
    ],
)
def test_the_platforms_are_told_apart(name, hip, mps, expected, monkeypatch):
    card = {"is_available": bool(name), "device_count": 1, "get_device_name": name, "get_arch_list": []}
    card["get_device_properties"] = SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-")
    for function, answer in card.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    found = machine.inspect()
    assert (found.platform, found.architecture) == expected


@pytest.mark.parametrize(
    ("platform", "architecture", "expected"),
    [
        ("rocm", "gfx942", {"MIOPEN_FIND_MODE": "2"}),
        ("rocm", "gfx1031", {"MIOPEN_FIND_MODE": "2", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}),
        ("rocm", "gfx1010", {"MIOPEN_FIND_MODE": "2"}),
        ("rocm", "gfx1100", {"MIOPEN_FIND_MODE": "2", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1", "cuDNN": False}),
        ("mps", None, {"PYTORCH_ENABLE_MPS_FALLBACK": "1"}),
    ],
)
def test_auto_gives_each_card_what_it_needs(platform, architecture, expected, before, monkeypatch):
    found = Machine(platform, {}, architecture, ("gfx942", "gfx1030", "gfx1100"))
    monkeypatch.setattr(machine, "inspect", lambda: found)
    with wb.compat.apply(quiet=True):
        assert dict(wb.compat.settings().items() - before[0].items()) == expected


def test_on_rocm_auto_asks_a_child_so_that_the_runtime_starts_after_the_variables(before, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("this starts the runtime"))
    found = Machine("rocm", {}, "gfx1103", ("gfx1100",))
    monkeypatch.setattr(probe_runner, "run_probes", lambda *_, **__: probe_runner.Outcome(found))
    with wb.compat.apply(quiet=True) as patch:
        assert (os.environ["HSA_OVERRIDE_GFX_VERSION"], patch.late) == ("11.0.0", {})


@pytest.mark.usefixtures("zluda")
def test_on_zluda_auto_probes_and_finds_that_fft_is_needed():
    with wb.compat.apply(quiet=True) as patch:
        assert patch.profile == "zluda"
        assert {"fft_on_cpu", "topk_on_cpu", "cudnn_off", "cublaslt_off"} <= set(patch.changed)


@pytest.mark.usefixtures("zluda")
def test_on_zluda_auto_spares_what_works_and_warns_of_a_broken_card(monkeypatch):
    results = {"arithmetic": "wrong", "FFT": "ok", "STFT": "ok", "top-k": "crashed"}
    findings = [Finding("cuda:0", *result) for result in results.items()] + [Finding("cpu", "top-k", "ok")]
    monkeypatch.setattr(probe_runner, "run_probes", lambda *_, **__: probe_runner.Outcome(findings=findings))
    with pytest.warns(RuntimeWarning, match="arithmetic on cuda:0: wrong"):
        patch = wb.compat.apply(quiet=True)
    with patch:
        assert "works here" in patch.skipped["fft_on_cpu"]
        assert "topk_on_cpu" in patch.changed


def test_before_torch_is_imported_a_named_profile_does_not_ask_the_gpu_either(python):
    script = """
        import workbench as wb
        from workbench.compat import machine
        machine.inspect = None
        assert "cudnn_off" in wb.compat.apply("zluda", quiet=True).changed
        import torch
        assert not torch.cuda.is_initialized()
    """
    assert python(script) == ""


def test_a_variable_that_torch_reads_at_import_is_in_time_only_before_it(python):
    script = """
        import sys, workbench as wb
        first = wb.compat.apply("mps", quiet=True)
        first.undo()
        assert "torch" not in sys.modules and not first.late and not first.lasting
        with wb.compat.apply("mps", quiet=True) as second:
            import torch
        assert not second.late and "until a restart" in second.lasting["mps_fallback"]
        wb.compat.apply("mps")
    """
    assert "TOO LATE? mps_fallback: it is read once, when torch is imported" in python(script)


def test_every_workaround_has_a_reason_and_a_source_and_is_in_the_manual():
    from tests.conftest import ROOT

    manual = (ROOT / "docs/compat.md").read_text(encoding="utf-8")
    fixes = {fix for profile in PROFILES for fix in wb.compat.workarounds(profile)}
    assert fixes == set(workaround.ALL.values())
    assert all(fix.reason and fix.source and f"`{fix.name}`" in manual for fix in fixes)
