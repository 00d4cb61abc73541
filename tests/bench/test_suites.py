import contextlib
import importlib
import inspect
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.conftest import ROOT
from tests.helpers import assert_near
from workbench import cli, runtime
from workbench.bench import bigvgan, report, runner
from workbench.bench.suites import codecs, snake, timing
from workbench.bench.timing import _gpu_times
from workbench.graph.engine import Engine
from workbench.kernels.snake import backward


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("tanh", [False, True])
@torch.no_grad()
def test_our_generator_is_bigvgan(tanh):
    sizes = {"num_mels": 100, "resblock_kernel_sizes": [3, 7, 11], "resblock_dilation_sizes": [[1, 3, 5]] * 3}
    theirs, _ = zoo.bigvgan(**sizes, use_tanh_at_final=tanh, use_bias_at_final=tanh)
    theirs.remove_weight_norm()
    ours, mel = bigvgan.Generator(16, (4, 2), tanh), torch.randn(2, 100, 9)
    ours.load_state_dict(zoo.randomised(theirs).state_dict())
    assert_near(ours(mel), theirs(mel), 1e-5)


@pytest.mark.parametrize(("size", "millions", "count"), [("v2", 112.4, 109), ("base", 14.0, 73)])
def test_the_vocoders_have_the_real_sizes(size, millions, count):
    with torch.device("meta"):
        model = wb.bench.vocoder(size)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions
    assert len(wb.accelerate(model).changed) == count + 1


def test_measure_reports_the_clock_and_leaves_out_the_warm_up(monkeypatch):
    now, costs = [0.0], {"fast": iter([50] + [0.01] * 999), "slow": iter([50] + [0.03] * 999)}
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    functions = {name: lambda name=name: now.__setitem__(0, now[0] + next(costs[name])) for name in costs}
    timings = wb.bench.measure(functions, "cpu")
    assert [(t["q20"], t["median"], t["q80"]) for t in timings.values()] == [(0.01,) * 3, (0.03,) * 3]


@pytest.mark.parametrize("launch", [20e-6, 150e-6, 900e-6])
def test_a_gpus_time_leaves_out_a_slow_launch(launch, monkeypatch):
    """The GPU is simulated. A piece of work starts when it has been launched and the one before it has ended."""
    clock = SimpleNamespace(host=0.0, gpu=0.0)

    def enqueue(on_host, on_gpu):
        clock.host += on_host
        clock.gpu = max(clock.gpu, clock.host) + on_gpu
        return clock.gpu

    def event(enable_timing):
        own = SimpleNamespace(elapsed_time=lambda end: 1e3 * (end.time - own.time))
        own.record = lambda: setattr(own, "time", enqueue(2e-6, 0))
        return own

    monkeypatch.setattr(torch, "empty", lambda *size, **options: SimpleNamespace(zero_=lambda: enqueue(8e-6, 85e-6)))
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(device=contextlib.nullcontext, Event=event, synchronize=bool))
    monkeypatch.setattr(time, "perf_counter", lambda: clock.host)
    times = _gpu_times(lambda: enqueue(launch, 13e-6), torch.device("cuda"), 7)
    monkeypatch.undo()
    assert times == pytest.approx([13e-6] * 7)


def test_an_errors_description_leaves_out_the_compilers_advice():
    error = RuntimeError("AssertionError: no split scan\n\nSet TORCHDYNAMO_VERBOSE=1 for the internal stack trace\n")
    assert runtime.describe(error) == "RuntimeError: AssertionError: no split scan"


def test_a_wrong_result_is_not_timed(monkeypatch):
    def off_at_the_edge(x, *rest, **options):
        y = wb.snake(x, *rest, **options)
        y[..., -1] += 1e-4 * (x.dtype != torch.float64)
        return y

    monkeypatch.setitem(snake.SnakeBenchmark.FUNCTIONS, "snake", off_at_the_edge)
    subject = snake.SnakeBenchmark("snake", (1, 2, 50), torch.float32, torch.device("cpu"))
    assert (subject.time().seconds, subject.sweep().best) == (None, None)
    comparison = runner.Comparison("snake", subject.x)
    for attempt in (
        lambda: subject.check_and_time(comparison, {}, runner.Options(subject.device, 0.01)),
        subject.sweep_points,
    ):
        with pytest.raises(report.WrongResult, match=r"last sample of every row.*off by 0\.0001"):
            attempt()


def test_the_command_prints_a_table_and_writes_a_report(tmp_path, capsys):
    path = tmp_path / "report.json"
    assert cli.main(["bench", "snake", "--quick", "--sweep", "--device", "cpu", "--output", str(path)]) == 0
    report, printed = wb.bench.recorded(path), capsys.readouterr().out
    assert report["machine"]["versions"]["torch"] == torch.__version__
    assert [case["name"] for case in report["cases"]] == ["alias_free_snake"] * 2 + ["snake"]
    for case in report["cases"]:
        assert all(0 < t["q20"] <= t["median"] <= t["q80"] for t in case["timings"].values())
        assert max(case["errors"].values()) < 1e-5, "every contender computes the same function"
    assert list(report["cases"][0]["timings"]) == ["eager", "torch.compile", "workbench", "copy"]
    assert "direct is left out" in printed
    assert "the fastest of 12 configs: {'tile':" in printed


@pytest.mark.parametrize(
    ("name", "contenders"),
    [
        ("vocoder", ["eager, fused Snake, channels-last, workbench, convolutions", "eager, fused Snake, workbench"]),
        ("codecs", ["eager, workbench, frozen, arithmetic", "eager, workbench, frozen, length repeated, arithmetic"]),
        pytest.param(
            "stream",
            [
                "eager, overlap-save, workbench, 20 pushes on, one long call",
                "one by one, workbench, one batch",
                "workbench",
                "workbench, single calls",
                "one by one, lengths repeated, workbench, equal clips",
            ],
            marks=pytest.mark.matrix,
        ),
        (
            "training",
            [*["eager, checkpointed, workbench, floor"] * 2, "eager, workbench, workbench, graphs=False"],
        ),
    ],
)
def test_the_benchmarks_of_a_whole_vocoder(tmp_path, name, contenders):
    assert cli.main(["bench", name, "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]) == 0
    cases = wb.bench.recorded(tmp_path / "r.json")["cases"]
    assert [", ".join(case["timings"]) for case in cases] == contenders
    assert max(error for case in cases for error in case["errors"].values()) < 1e-5


SUITES = ["snake", "filters", "vocoder", "codecs", "runtimes", "stream", "training"]
SUITES += ["timing", "decode", "transcribe", "align", "compat"]


@pytest.mark.parametrize("name", SUITES)
def test_every_row_fits_its_function_and_quick_reaches_the_code_of_a_gpus_rows(name):
    suite = importlib.import_module(f"workbench.bench.suites.{name}").SUITE
    for function, *arguments in (*suite.quick, *suite.cpu, *suite.cuda):
        inspect.signature(function).bind("options", *arguments)
    unreached = {row[0].__name__ for row in (*suite.cpu, *suite.cuda)} - {row[0].__name__ for row in suite.quick}
    assert unreached <= {"_first_calls", "first_step", "_doctor"}, (
        "only those that start with empty compile caches are too slow"
    )


@pytest.mark.parametrize("path", sorted((ROOT / "data/benchmarks").glob("*.json")), ids=lambda path: path.stem)
def test_every_stored_report_opens_and_prints(path):
    for case in wb.bench.recorded(path.stem)["cases"]:
        text = report.table(case)
        assert all(report.duration(timing["median"]) in text for timing in case["timings"].values())


def test_a_row_whose_package_is_missing_is_left_out_and_a_suite_of_them_is_refused():
    def needs(options, package):
        importlib.import_module(package)
        return runner.single_time(options, package, "importing", [1.0])

    suite = runner.Suite(quick=[(needs, "absent"), (needs, "json")], cpu=[(needs, "absent")], cuda=[])
    with pytest.warns(RuntimeWarning, match="absent is left out: No module"):
        assert [case["name"] for case in suite.cases(torch.device("cpu"), quick=True)] == ["json"]
    with pytest.raises(runner.CannotCompare, match="No module named 'absent'"):
        list(suite.cases(torch.device("cpu")))


def test_a_peer_that_compiles_again_for_most_new_lengths_is_left_out():
    def recompiles(inputs):
        raise RuntimeError("Detected recompile")

    contenders = {"eager": abs, "torch.compile": recompiles, "workbench": abs, "frozen": abs}
    comparison = runner.Comparison("codec", torch.ones(1))
    codecs._time_new_lengths(comparison, contenders, lambda seconds: round(50 * seconds), int)
    case = comparison.record()
    calls = {name: timing["calls"] for name, timing in case["timings"].items()}
    assert calls == dict.fromkeys(["eager", "workbench", "frozen", "length repeated"], 9)
    assert "compiles again" in case["left_out"]["torch.compile"]


@pytest.mark.matrix
def test_the_alignment_benchmark_runs(tiny, tmp_path, capsys):
    assert cli.main(["bench", "align", "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]) == 0
    assert wb.bench.recorded(tmp_path / "r.json")["cases"][0]["errors"] == {"workbench": 0}
    assert "× real time" in capsys.readouterr().out


def test_a_wrong_gradient_or_vocoder_is_not_timed(monkeypatch):
    gradients, call = backward.gradients, Engine.__call__
    monkeypatch.setattr(backward, "gradients", lambda *given: (gradients(*given)[0], 1.01 * gradients(*given)[1]))
    with pytest.raises(report.WrongResult, match="Output 1 is wrong in every sample"):
        wb.bench.compare_training((1, 2, 50), device="cpu")
    monkeypatch.setattr(Engine, "__call__", lambda *given: 1.001 * call(*given))
    with pytest.raises(report.WrongResult, match="further from float64"):
        wb.bench.compare_vocoders(frames=2, device="cpu")


def test_the_tiny_vocoder_is_compared_in_float32_under_pytorchs_default_flags(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    case = wb.bench.compare_vocoders(frames=256 if device == "cuda" else 2, device=device, seconds=0.01)
    assert case["errors"]["workbench"] < 1e-5  # TF32 alone rounds each operand by up to 5e-4
    assert torch.backends.cudnn.allow_tf32


def test_the_timing_benchmark_checks_and_times_both_kernels(tmp_path, capsys, monkeypatch):
    command = ["bench", "timing", "--quick", "--output", str(tmp_path / "report.json")]
    assert cli.main(command) == 0
    cases = wb.bench.recorded(tmp_path / "report.json")["cases"]
    assert {case["name"]: list(case["timings"]) for case in cases} == {
        kernel: ["Whisper", "workbench", "copy"] for kernel in ("dtw", "median_filter")
    }
    monkeypatch.setitem(timing.DtwBenchmark.FUNCTIONS, "dtw", lambda x, config: wb.dtw(-x))
    assert cli.main(command) == 1
    assert "dtw was not timed" in capsys.readouterr().err


def test_what_was_measured_before_an_interruption_is_kept(tmp_path, monkeypatch):
    first = wb.bench.recorded()["cases"][0]

    def interrupted(*arguments, **options):
        yield first
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.Suite, "cases", interrupted)
    assert cli.main(["bench", "snake", "--output", str(tmp_path / "report.json")]) == 130
    assert wb.bench.recorded(tmp_path / "report.json")["cases"] == [first]


def test_an_unwritable_report_is_refused_before_measuring(tmp_path, capsys):
    assert cli.main(["bench", "snake", "--output", str(tmp_path / "missing/report.json")]) == 1
    assert "cannot write the report" in capsys.readouterr().err


def test_a_failed_save_leaves_the_old_report(tmp_path, monkeypatch):
    def full_disk(self, text, **options):
        self.write_bytes(text[:9].encode())
        raise OSError("no space")

    report.save({"cases": [1]}, path := tmp_path / "report.json")
    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(OSError, match="no space"):
        report.save({"cases": [2]}, path)
    assert (wb.bench.recorded(path)["cases"], list(tmp_path.iterdir())) == ([1], [path])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a report"),
        (json.dumps({"format": report.FORMAT, "version": 2}), "version 2"),
    ],
)
def test_a_bad_report_is_named(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ValueError, match=f"report.json .*{message}"):
        wb.bench.recorded(tmp_path / "report.json")


@pytest.mark.filterwarnings("ignore:workbench. too late")
def test_a_workaround_is_timed_without_and_then_with(monkeypatch, tmp_path, capsys):
    def by_the_flag(functions, device, seconds):
        next(iter(functions.values()))()
        median = 0.001 if torch.backends.cuda.flash_sdp_enabled() else 0.003
        return {name: {"median": median} for name in functions}

    monkeypatch.setattr("workbench.bench.suites.compat.measure", by_the_flag)
    assert cli.main(["bench", "compat", "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]) == 0
    assert "flash_attention_off, attention: 1 ms without, 3 ms with: 3.00 ×" in capsys.readouterr().out
    assert wb.bench.recorded(tmp_path / "r.json")["cases"][0]["timings"]["workbench"]["median"] > 0
    with wb.compat.simulate_zluda(), pytest.raises(ValueError, match="use the CPU"):
        wb.bench.workaround_costs()
    with wb.compat.apply("rocm", quiet=True), pytest.raises(ValueError, match="undo them first"):
        wb.bench.workaround_costs("cpu")


@pytest.mark.matrix
def test_the_transcription_benchmark_runs_and_refuses_wrong_words(tiny, tmp_path, capsys, monkeypatch):
    command = ["bench", "transcribe", "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]
    assert cli.main(command) == 0
    assert wb.bench.recorded(tmp_path / "r.json")["cases"][0]["errors"]["workbench"] < 0.2
    assert "word errors" in capsys.readouterr().out
    monkeypatch.setattr(wb.Alignment, "text", "something else")
    assert cli.main(command) != 0


def test_the_decode_benchmark_runs_and_refuses_a_wrong_decoder(tmp_path, capsys, monkeypatch):
    from workbench.models.whisper.decoder import DecodeBatch

    assert cli.main(["bench", "decode", "--quick", "--device", "cpu", "--output", str(tmp_path / "r.json")]) == 0
    cases = wb.bench.recorded(tmp_path / "r.json")["cases"]
    assert list(cases[1]["timings"]) == ["Whisper", "cast once", "CUDA graph", "rules on GPU", "workbench", "floor"]
    assert [list(case["timings"]) for case in cases[2:]] == [["Whisper", "workbench", "floor"]] * 2
    assert len(cases[0]["curves"][0]["medians"]) == len(cases[0]["library"])
    assert "beam of 5" in capsys.readouterr().out
    monkeypatch.setattr(
        DecodeBatch, "decode_one_token", lambda self, step=DecodeBatch.decode_one_token: 1.5 * step(self)
    )
    with pytest.raises(report.WrongResult, match="decoding is off"):
        wb.bench.compare_decoding("quick", tokens=5, device="cpu")
