"""Timing and sweeping, on a clock that the kernel itself advances."""

import collections
import itertools
import json
import time

import numpy as np
import pytest
import torch

import workbench as wb
from tests.conftest import ROOT
from workbench.bench import KernelBenchmark, kernel_benchmark
from workbench.bench.cards import TritonKernel
from workbench.bench.measurement import InputTiming
from workbench.bench.roofline import count_flops


@pytest.fixture
def spend(monkeypatch):
    """Adds to the clock. Each reading adds a microsecond, and the peak is 1 TFLOP/s."""
    now = [0.0]

    def advance(seconds):
        now[0] += seconds
        return now[0]

    monkeypatch.setattr(time, "perf_counter", lambda: advance(1e-6))
    monkeypatch.setattr(time, "sleep", advance)
    monkeypatch.setattr(kernel_benchmark, "compute_floor", lambda flops, device: flops.total / 1e12)
    return advance


def bench_with(spend, costs, **options):
    """`costs` has the milliseconds of each config's calls in turn. "wrong" is the fastest of all."""
    cycles = {key: itertools.cycle(values) for key, values in costs.items()}

    def fn(x, key):
        if key == "interrupt":
            raise KeyboardInterrupt
        spend(next(cycles[key]) / 1e3)
        return 2 * x + (key == "wrong")

    def reference(x):
        spend(0.04)
        return x + x

    return KernelBenchmark(fn, reference, options.pop("inputs", (torch.randn(1000),)), {"key": list(costs)}, **options)


def test_a_measurement_has_eager_the_kernel_and_the_floor(spend):
    inputs = {"short": (torch.randn(10),), "long": (torch.randn(1000),)}
    measurement = bench_with(spend, {"a": [10]}, inputs=inputs, flops=lambda x: 5e6 * len(x)).time()
    medians = {name: timing["median"] for name, timing in measurement.timings.items()}
    assert medians == pytest.approx({"eager": 0.04, "kernel": 0.01, "floor": 0.005}, rel=1e-3)
    assert measurement.seconds == pytest.approx(0.02, rel=1e-3)
    assert [(each.flops, each.nbytes) for each in measurement.inputs.values()] == [(5e7, 80), (5e9, 8000)]
    assert "long: 10 ms on" in repr(measurement)
    assert "4.00 times as fast as eager, 2.00 × the floor" in repr(measurement)


@pytest.mark.parametrize(
    ("costs", "best", "words"),
    [
        ({"default": [10], "wrong": [1], "b": [7], "c": [8]}, "b", "it takes 7 ms, and the default 10 ms"),
        ({"default": [8, 10, 12], "b": [7, 9, 11]}, "default", "Keep the default"),
        ({"default": [10], "b": [9.9]}, "default", "Keep the default"),
        ({"default": [10], "lucky at first": [5] * 60 + [20] * 999}, "default", "Keep the default"),
        ({"wrong": [1], "b": [9], "c": [8]}, "c", "the fastest that passes"),
    ],
)
def test_a_sweep_gives_one_answer_that_allows_for_noise(spend, costs, best, words):
    sweep = bench_with(spend, costs).sweep()
    assert sweep.best == {"key": best}
    assert words in sweep.verdict
    assert [key for key in costs if f"'{key}'" in sweep.verdict] == [best]
    assert [row[0] for row in sweep.table() if "best" in row[-1]] == [best]


def test_an_interrupt_returns_what_was_measured(spend):
    sweep = bench_with(spend, {"a": [10], "b": [5], "interrupt": [], "d": [1]}).sweep()
    assert (sweep.best, len(sweep.rows)) == ({"key": "b"}, 2)
    assert "stopped after 2 of 4" in repr(sweep)


def test_a_lost_device_ends_the_sweep_and_keeps_its_rows(spend, monkeypatch):
    def synchronize():
        raise RuntimeError("an illegal memory access")

    def fn(x, key):
        if key == "wild":
            monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
        return 2 * x

    sweep = KernelBenchmark(fn, lambda x: x + x, (torch.ones(9),), {"key": ["a", "wild", "c"]}).sweep()
    assert (sweep.best, [row.ok for row in sweep.rows]) == ({"key": "a"}, [True, False])
    assert all(words in sweep.rows[1].reason for words in ("illegal memory access", "the sweep ends here"))


def test_a_config_that_fails_only_when_timed_does_not_stop_the_sweep(spend):
    bench = bench_with(spend, {"a": [10], "b": [1, 1, 1, None], "c": [5]})
    assert [(row.ok, "while being timed" in row.reason) for row in bench.sweep().rows] == [(1, 0), (0, 1), (1, 0)]


def test_configs_as_people_write_them():
    def fn(x, BLOCK=64, mode="a", shape=(1, 1)):
        return x + 0

    configs = {"BLOCK": np.array([16, 32, 32]), "mode": "b", "shape": [(1, 1), (2, 2)]}
    bench = KernelBenchmark(fn, torch.clone, torch.ones(3), configs)
    assert bench.configs == {"BLOCK": [16, 32], "mode": ["b"], "shape": [(1, 1), (2, 2)]}
    assert bench.check(BLOCK=16).config == {"BLOCK": 16, "mode": "a", "shape": (1, 1)}
    assert len(bench._grid()) == 5, "the function's own default is swept too"


def test_a_sweep_is_saved_and_loaded_whole(spend, tmp_path):
    sweep = bench_with(spend, {(1, "é"): [10], "wrong": [1], 2.5: [5]}, name="<b>").sweep()
    sweep.save(path := tmp_path / "sweep.json")
    assert wb.bench.load_sweep(path) == sweep
    for encoding in ("utf-8-sig", "utf-16"):  # after an editor
        path.write_text(json.dumps(json.loads(path.read_bytes()), ensure_ascii=False), encoding=encoding)
        assert wb.bench.load_sweep(str(path)) == sweep
    sweep.rows[0].config["key"] = torch.float16
    with pytest.raises(TypeError, match=r"a config holds torch\.float16"):
        sweep.save(path)
    assert wb.bench.load_sweep(path).best == {"key": 2.5}


def test_a_file_of_version_1_loads_into_config():
    best = wb.bench.load_sweep(ROOT / "tests/bench/sweep-1.json").best
    x, alpha = torch.randn(1, 2, 99), torch.ones(2)
    assert best == {"tile": 512}
    torch.testing.assert_close(wb.snake(x, alpha, log_scale=False, config=best), x + x.sin() ** 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "workbench-bench"}, "is not a saved sweep"),
        ({"version": 2}, "version 2"),
        ({"rows": [{"ok": True}]}, "damaged"),
        ({"best": {"tile": 7}}, "is not one that passed"),
    ],
)
def test_a_bad_file_is_named(tmp_path, changes, message):
    saved = json.loads((ROOT / "tests/bench/sweep-1.json").read_bytes())
    (tmp_path / "bad.json").write_text(json.dumps(saved | changes))
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        wb.bench.load_sweep(tmp_path / "bad.json")


def kernel(**changes):
    usual = {"name": "k", "card": "H100", "programs": 999, "warps": 4, "registers": 32, "spilled_bytes": 0}
    usual |= {"shared_bytes": 0, "occupancy": 1, "limited_by": "warps", "nbytes": 1e9, "asm": {}, "seconds": 3e-3}
    return TritonKernel(**usual | changes)


@pytest.mark.parametrize(
    ("seconds", "flops", "kernels", "words"),
    [
        (1.1e-3, 1e9, [], "memory-bound, at 91% of a copy's bandwidth"),
        (1.25e-2, 1e11, [], "compute-bound, at 80%"),
        (4e-6, 1e9, [], "launch latency"),
        (4e-3, 1e9, [kernel()], "25% of a copy's bandwidth and 2% of a matmul's FLOP/s, so it is at neither roof"),
        (4e-3, 1e9, [kernel(spilled_bytes=64)], "k spills 64 bytes"),
        (4e-3, 1e9, [kernel(programs=8)], "only 8 programs for 132"),
        (4e-3, 1e9, [kernel(occupancy=0.125, limited_by="registers")], "12%, limited by registers"),
        (6e-3, 1e9, [kernel(), kernel()], "2 kernels move 2.0 times the bytes"),
        (9e-3, 1e9, [kernel()], "take only 3 ms"),
    ],
)
def test_one_sentence_says_what_limits_a_kernel(seconds, flops, kernels, words):
    timings = dict.fromkeys(("kernel", "floor"), dict.fromkeys(("median", "q20", "q80"), seconds))
    timing = InputTiming("H100", flops, 1e9, 1e12, 1e13, kernels, timings, 132)
    assert words in timing.limit
    assert timing.limit.count(". ") == 0


def test_flops_are_counted_from_the_reference():
    x, weight = torch.ones(2, 4, 100), torch.ones(6, 4, 3)
    assert count_flops(lambda: x + torch.sin(x) ** 2)[:2] == (3 * 800, 0)
    assert count_flops(lambda: torch.conv1d(x, weight).sum())[:2] == (2 * 6 * 98, 2 * (2 * 6 * 98) * 4 * 3)
    assert count_flops(lambda: torch.conv1d(x, weight[:4, :1], groups=4))[:2] == (2 * (2 * 4 * 98) * 3, 0)
    assert count_flops(lambda: x.transpose(1, 2).contiguous()).total == 0
    heads = torch.ones(1, 2, 10, 8)
    assert count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)).matmul == 6400


@pytest.mark.parametrize("method", ["time", "sweep"])
def test_with_gradients_both_passes_are_checked_and_timed(device, method):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, name, slope):
            ctx.save_for_backward(x)
            ctx.name, ctx.slope = name, slope
            passes[name, "forward"] += 1
            return x * x

        @staticmethod
        def backward(ctx, grad):
            passes[ctx.name, "backward"] += 1
            return ctx.slope * ctx.saved_tensors[0] * grad, None, None

    def square(x, slope=2):
        return Square.apply(x, "kernel", slope)

    x, passes = torch.randn(4, 250, device=device), collections.Counter()
    bench = KernelBenchmark(square, lambda x: Square.apply(x, "eager", 2), (x,), {"slope": [2, 3]})
    result = getattr(bench, method)(gradients=True)
    assert "the forward and the backward pass together" in repr(result)
    assert passes["kernel", "forward"] == passes["kernel", "backward"]
    if method == "sweep":
        assert [row.ok for row in result.rows] == [True, False]
        return
    assert min(passes[name, "backward"] - result.timings[name]["calls"] for name in ("kernel", "eager")) > 0
    assert (result.largest.nbytes, result.largest.flops) == (5 * x.nbytes, 3 * x.numel())
    assert "gradient of x" in bench.time(gradients=True, slope=3).check.reason
    forward = bench.time(slope=3)
    assert (forward.ok, forward.largest.nbytes, "backward" in repr(forward)) == (True, 2 * x.nbytes, False)
