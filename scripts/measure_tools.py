"""Measures the notebook's own tools, for docs/benchmarks.md: python scripts/measure_tools.py

It prints how soon a slider answers, how our times compare with Triton's `do_bench`, and what a profile adds up to.
"""

import functools
import statistics
import time

import torch

import workbench as wb
from workbench.bench.report import duration, machine_name
from workbench.bench.suites.builtin import benchmark_class
from workbench.bench.timing import wall_times

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def sliders() -> None:
    """Print the time from moving a slider to having its checked result as a PNG, which a browser then only shows."""
    shape = (4, 96, 131072) if ON_GPU else (1, 96, 65536)
    for kernel, training in (("alias_free_snake", False), ("snake", False), ("alias_free_snake", True)):
        panel, times = wb.ui.TuningPanel(kernel, shapes=shape, training=training), []
        control = panel._controls["block" if ON_GPU else "tile"]  # neither needs a new compilation
        for index in [index for index in range(len(control.options)) if index != control.index][-6:]:
            began = time.perf_counter()
            control.index = index
            times.append(time.perf_counter() - began)
            assert " passes" in panel._result.lines[0], panel._result.lines
        name = kernel + ", both passes" * training
        print(f"slider, {name} {shape}: median {duration(statistics.median(times))}, at most {duration(max(times))}")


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
    sliders()
