"""Measures the notebook's own tools, for docs/benchmarks.md: python scripts/measure_tools.py

It prints how our times compare with Triton's `do_bench`, what a profile adds up to, how long the first notebook takes,
and how soon each slider answers.
"""

import functools
import inspect
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import workbench as wb
from workbench.bench.report import duration, machine_name
from workbench.bench.suites.builtin import benchmark_class
from workbench.bench.timing import wall_times

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def _time_moves() -> None:
    """Move each slider of each panel in this notebook through its values, and print how soon the result is shown."""
    import gc
    import statistics
    import time

    from ipywidgets import IntSlider, SelectionSlider

    from workbench.ui.panels.base import Panel

    for panel in [each for each in gc.get_objects() if issubclass(type(each), Panel)]:
        shown, times = list[float](), []

        def present(*view: object, shown: list[float] = shown, own: object = panel._result.present) -> None:
            own(*view)  # type: ignore[operator]
            shown.append(time.perf_counter())  # a new picture may equal the last, so its bytes cannot tell

        panel._result.present = present
        for control in panel._controls.values():
            if isinstance(control, IntSlider | SelectionSlider) and control.layout.display != "none":
                key = "index" if isinstance(control, SelectionSlider) else "value"
                values = range(len(control.options)) if key == "index" else range(control.min, control.max + 1)
                start = getattr(control, key)
                for value in [*(each for each in values[:: len(values) // 12 + 1] if each != start), start]:
                    shown.clear()
                    began = time.perf_counter()
                    setattr(control, key, value)
                    assert not panel._result.error, panel._result.lines
                    assert not panel._result.failed, panel._result.lines
                    times.append((shown[0] - began, f"{control.description}={control.value}"))
        if times:
            median, (most, where) = statistics.median(each for each, _ in times), max(times)
            print(
                f"  {type(panel).__name__}, {len(times)} moves: median {median:.2f} s, at most {most:.2f} s ({where})"
            )


def sliders() -> None:
    """Run each notebook, and print the time from a slider's move to its picture as a PNG, ready for a browser."""
    import nbformat
    from nbclient import NotebookClient

    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        notebook = nbformat.read(path, 4)
        if any("Panel(" in cell.source for cell in notebook.cells):
            notebook.cells.append(nbformat.v4.new_code_cell(f"{inspect.getsource(_time_moves)}_time_moves()"))
            NotebookClient(notebook).execute(cwd=path.parent)
            print(path.name, "".join(output.get("text", "") for output in notebook.cells[-1].outputs), sep="\n", end="")


def cold_start() -> None:
    """Run the first notebook with empty compile caches, and print when its first sound comes, and when it ends."""
    import nbformat
    from nbclient import NotebookClient

    notebook, ends = nbformat.read(NOTEBOOKS / "00_start.ipynb", 4), []
    client = NotebookClient(notebook, on_cell_executed=lambda cell, **_: ends.append((cell, time.perf_counter())))
    with tempfile.TemporaryDirectory() as folder:
        names = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR")
        began = time.perf_counter()
        client.execute(cwd=NOTEBOOKS, env=os.environ | {name: f"{folder}/{name}" for name in names})
    sound = next(end for cell, end in ends if "<audio" in str(cell.outputs))
    print(f"00_start from cold caches: a sound after {sound - began:.1f} s, and done after {ends[-1][1] - began:.1f} s")


def against_do_bench() -> None:
    from triton.testing import do_bench

    for kernel in ("alias_free_snake", "snake"):
        for shape in ((1, 96, 65536), (1, 96, 131072), (4, 96, 131072), (16, 96, 131072)):
            bench = benchmark_class(kernel)(kernel, shape, torch.float32, DEVICE)
            ours = bench.time().seconds or 0
            theirs = do_bench(functools.partial(bench.run, *bench.args), return_mode="median") / 1e3
            print(f"{kernel} {shape}: ours {duration(ours)}, do_bench {duration(theirs)}, ratio {ours / theirs:.3f}")


def profile_ratios(model: torch.nn.Module, mel: torch.Tensor) -> tuple[float, float, float]:
    """Return three ratios that show how well a profile adds up.

    They are the layers' sum over the profile's own call; that sum over calls made around the profile; and the kernels
    alone over those calls.

    A profile takes its overhead from its own calls, so only the last is free of that fit.
    """
    call = functools.partial(model, mel)
    before, profile, after = wall_times(call, DEVICE, 3), wb.profile(model, mel), wall_times(call, DEVICE, 3)
    layers, others = sum(row.seconds for row in profile.layers), statistics.median(before + after)
    return layers / profile.seconds, layers / others, (layers - profile.overhead) / others


@torch.no_grad()
def profiles() -> None:
    for size, frames in (("v2", 2048), ("v2", 256)) if ON_GPU else (("base", 64),):
        model, mel = wb.bench.vocoder(size).to(DEVICE), torch.randn(1, 100, frames, device=DEVICE)
        for state in ("stock", "accelerated"):
            if state == "accelerated":
                wb.accelerate(model)
            wall_times(functools.partial(model, mel), DEVICE, 2)
            columns = zip(*(profile_ratios(model, mel) for _ in range(5)), strict=True)
            print(f"profile, BigVGAN {size}, {frames} frames, {state}:")
            for name, ratios in zip(("own call", "other calls", "kernels alone"), columns, strict=True):
                print(f"  {name}: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    print(machine_name(DEVICE), torch.__version__)
    if ON_GPU:
        against_do_bench()
    profiles()
    cold_start()
    sliders()
