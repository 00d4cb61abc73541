"""A tuning panel must not mislead when cells are edited and run again, or when a sweep is disturbed."""

import asyncio
import re
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.helpers import need
from workbench.bench import KernelBenchmark
from workbench.ui import cells

SHAPES = [(1, 2, 1000), (2, 3, 77)]
HELPER = "def gain():\n    return 2"
KERNEL = "def double(x, k=0):\n    return gain() * x"
BENCH = "bench = wb.bench.KernelBenchmark(double, lambda x: x + x, (torch.ones(9),), {'k': [0, 1]})"
PANEL = "panel = wb.ui.TuningPanel(bench)"


@pytest.fixture
def run(monkeypatch):
    """Runs cells in IPython, and returns their variables."""

    def run(*sources):
        for source in sources:
            shell.run_cell(source).raise_error()
        return shell.user_ns

    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))
    for module in ("panels.tuning", "cells"):
        monkeypatch.setattr(f"workbench.ui.{module}.get_ipython", lambda: shell)
    run("import torch, workbench as wb")
    return run


def text(panel):
    return "\n".join(line for result in panel._results() for line in result.lines)


@pytest.mark.parametrize(
    ("edited", "name"), [(HELPER.replace("2", "3"), "gain"), (KERNEL.replace("* x", "* x + 1"), "double")]
)
def test_a_panel_drops_its_verdict_when_the_kernels_cell_is_edited(run, edited, name):
    panel = run(HELPER, KERNEL, BENCH, PANEL)["panel"]
    panel._sweeps.start_button.click()
    run(HELPER + "  # a comment", "\n" + KERNEL)
    assert "double passes" in text(panel)
    run(edited)
    assert re.fullmatch(f"Out of date: {name} changed.*", text(panel))
    panel._controls["k"].value = 1
    assert ("passes" in text(panel), bytes(panel._result.image.value)) == (False, b"")
    assert panel._sweeps.start_button.disabled
    assert "passes" not in text(run(PANEL)["panel"])
    later = run(BENCH, PANEL)["panel"]
    assert ("double FAILS" in text(later), later.sweep) == (True, None)
    run(HELPER, KERNEL)
    assert ("double passes" in text(panel), "Out of date" in text(later)) == (True, True)


def test_editing_a_triton_kernel_under_its_launcher_is_noticed(run):
    need("triton")
    kernel = "@triton.jit\ndef kernel(x, y):\n    tl.store(y, 2 * tl.load(x))"
    launcher = "def double(x, k=0):\n    kernel[(1,)](x, y := torch.empty_like(x))\n    return y"
    panel = run("import triton, triton.language as tl", kernel, launcher, BENCH.replace("9", "1"), PANEL)["panel"]
    assert "double passes" in text(panel)
    assert "nothing is timed" in panel._note.value
    run(kernel.replace("2 *", "3 *"))
    assert text(panel).startswith("Out of date: kernel changed")
    assert "double FAILS" in text(run(PANEL)["panel"])


def test_a_cell_that_needs_triton_is_skipped_only_where_there_is_none(run, monkeypatch, capsys):
    run("wb.ui.skip_cells_without_triton()", "wb.ui.skip_cells_without_triton()", "ran = []")
    for installed in (True, False):
        monkeypatch.setattr(cells, "find_spec", lambda name, installed=installed: installed or None)
        names = run(f"# needs Triton\nran.append('marked {installed}')", "ran.append('plain')  # needs Triton")
        assert capsys.readouterr().out.count("This cell was skipped") == (not installed)
    assert names["ran"] == ["marked True", "plain", "plain"]


def test_running_the_panels_cell_again_keeps_its_shape_and_its_sweeps():
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES)
    panel._subject.typed.value = "3, 1, 40"
    panel._sweeps.start_button.click()
    again = wb.ui.TuningPanel("snake", shapes=SHAPES)
    assert (again._controls["shape"].value, again.sweep) == ((3, 1, 40), panel.sweep)
    assert again.sweep.input == "(3, 1, 40) float32"
    assert wb.ui.TuningPanel("alias_free_snake", shapes=SHAPES).sweep is None


def test_running_a_users_cells_again_keeps_the_sweep(run):
    panel = run(HELPER, KERNEL, BENCH, PANEL)["panel"]
    panel._sweeps.start_button.click()
    assert run(HELPER, KERNEL, BENCH, PANEL)["panel"].sweep is panel.sweep is not None


def sweep_and(panel, action):
    """Sweep as in a notebook, and call `action` after the first config."""

    async def click():
        panel._sweeps.start_button.click()
        while panel._sweeps.progress.value != 1:
            await asyncio.sleep(0.001)
        action()
        while panel._sweeps.is_running:
            await asyncio.sleep(0.001)

    asyncio.run(click())


def test_a_stopped_sweep_offers_the_default_and_does_not_replace_a_finished_one():
    bench = KernelBenchmark(lambda x, k=3: 2 * x, lambda x: x + x, (torch.ones(9),), {"k": [1, 2, 3]})
    panel = wb.ui.TuningPanel(bench)
    sweep_and(panel, panel._sweeps.stop)
    assert (len(panel.sweep.rows), panel.sweep.best) == (1, {"k": 3})
    panel._sweeps.start_button.click()
    finished = panel.sweep
    sweep_and(panel, panel._sweeps.stop)
    assert (panel.sweep is finished, len(finished.rows)) == (True, 3)
    assert "stopped after 1 of 3, so the earlier one stays" in text(panel)


def test_a_sweep_keeps_its_shape_when_another_is_chosen_meanwhile():
    panel = wb.ui.TuningPanel("snake", shapes=SHAPES)
    sweep_and(panel, lambda: setattr(panel._controls["shape"], "index", 1))
    exec(panel._sweeps.code, names := {})
    assert (panel.sweep.input, names["y"].shape) == ("(1, 2, 1000) float32", SHAPES[0])
    assert "not of the input that is chosen above" in text(panel)


@pytest.mark.parametrize("values", [[torch.float32, torch.float64], [torch.add, torch.Tensor.add], [torch.inf]])
def test_code_is_offered_only_if_it_runs(values):
    panel = wb.ui.TuningPanel(KernelBenchmark(lambda x, k: x + 0, torch.clone, (torch.ones(9),), {"k": values}))
    panel._sweeps.start_button.click()
    exec(panel._sweeps.code, names := {})
    assert names.get("config") == (panel.sweep.best if torch.float32 in values else None)


def test_a_panel_starts_from_a_sweep_of_all_the_inputs_of_a_module(tmp_path):
    def convolve(module, x, k=0):
        return torch.conv1d(x, module.weight, module.bias)

    inputs = {f"layer {n}": (torch.nn.Conv1d(n, 2, 3), torch.randn(1, n, 30)) for n in (2, 9)}
    bench = KernelBenchmark(convolve, lambda module, x: module(x), inputs, {"k": [0, 1]})
    bench.sweep(gradients=True).save(tmp_path / "sweep.json")
    panel = wb.ui.TuningPanel(bench, training=True, sweep=tmp_path / "sweep.json")
    assert (panel._controls["(input)"].value, panel.sweep.input) == ("layer 9", "layer 2, layer 9")
    assert re.search("(?s)convolve passes.*backward pass together.*as fast as eager", "\n".join(panel._result.lines))
    assert "not of the input" not in text(panel)


def autotuned_bench(device, *faults):
    triton, kernels = need("triton"), need("tests.bench.kernels")

    def sum_of_squares(x):
        tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total := x.new_zeros(1), len(x))
        return total

    configs = [triton.Config({"BLOCK": 64, "FAULT": ""}, num_warps=2), triton.Config({"BLOCK": 128, "FAULT": ""})]
    configs += [triton.Config({"BLOCK": 64, "FAULT": fault}) for fault in faults]
    options = {"do_bench": pytest.fail} if device == "cpu" else {}  # with no GPU, Triton 3.3 needs one
    tuned = triton.autotune(configs, ["length"], reset_to_zero=["total_ptr"], **options)(kernels.sum_of_squares_kernel)
    x = torch.randint(1, 9, (100,), device=device).float()
    return KernelBenchmark(sum_of_squares, lambda x: x.square().sum(0, keepdim=True), (x,)), tuned


def test_an_autotuned_kernel_gets_sliders_from_its_own_configs(device):
    bench, tuned = autotuned_bench(device)
    panel, configs = wb.ui.TuningPanel(bench), list(tuned.configs)
    assert panel._subject.current()[0].configs == {"BLOCK": [64, 128], "num_warps": [2, 4]}
    for block, warps in ((128, 2), (64, 4)):
        panel._controls["BLOCK"].value, panel._controls["num_warps"].value = block, warps
        assert [(kernel.programs, kernel.warps) for kernel in panel._kernels] == [(128 // block, warps)]
    panel._sweeps.start_button.click()
    assert sorted(tuple(row.config.values()) for row in panel.sweep.rows if row.ok) == [(64, 2), (128, 4)]
    assert (tuned.configs, bench.configs) == (configs, {})
    assert (bool(panel._sweeps.code), "Use " in text(panel) or "Keep " in text(panel)) == (device == "cuda",) * 2
    exec(panel._subject.current()[0].code({"BLOCK": 128, "num_warps": 4}), names := {})
    assert names["sum_of_squares_kernel_config"].all_kwargs() == configs[1].all_kwargs()


def test_a_wrong_config_of_an_autotuner_is_reported_wherever_the_sliders_are(device):
    panel = wb.ui.TuningPanel(autotuned_bench(device, "short")[0])
    panel._controls["FAULT"].value = ""
    assert re.match("sum_of_squares FAILS when triton.autotune chooses.*FAULT: short", text(panel))
