"""A user's Triton kernel: on the GPU if there is one, and in the interpreter with no variable set."""

import copy
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.conftest import GPU
from tests.helpers import each_type, missing, need
from workbench.bench import KernelBenchmark, cards, launches
from workbench.bench.check.redzones import PoisonedAllocations, Redzones


@pytest.fixture
def kernels():
    need("triton")
    return need("tests.bench.kernels")


def snake_bench(kernels, device="cpu", dtype=torch.float32, configs=None, **options):
    args = torch.randn(3, 1001, device=device).to(dtype), torch.tensor([0.5, 1.5, 3], device=device).to(dtype)
    return KernelBenchmark(kernels.snake, kernels.snake_reference, args, configs, **options)


def version():
    return tuple(map(int, need("triton").__version__.split(".")[:2]))


@each_type
def test_a_right_kernel_passes_and_its_resources_are_read(kernels, device, dtype):
    check = snake_bench(kernels, device, dtype).check(num_warps=2)
    assert (check.ok, check.interpreted) == (True, device == "cpu")
    (kernel,) = check.kernels
    assert (kernel.name, kernel.programs, kernel.warps, kernel.spilled_bytes) == ("snake_kernel", 12, 2, 0)
    assert 8 < kernel.registers < 100
    assert "ld.global" in kernel.assembly
    assert __file__.rpartition("/")[0] not in kernel.assembly
    assert f"{kernel.registers} registers per thread" in repr(check)


@each_type
def test_the_interpreter_does_half_precision_loops_and_libdevice(kernels, dtype):
    x = torch.randn(3, 200).to(dtype)
    assert (check := KernelBenchmark(kernels.energy, kernels.energy_reference, (x,)).check()), check
    assert not KernelBenchmark(kernels.energy, lambda x: 1.1 * kernels.energy_reference(x), (x,)).check()
    if dtype != torch.float32:
        assert KernelBenchmark(kernels.matmul, torch.mm, tuple(torch.randn(2, 32, 32).to(dtype))).check()


def test_tensor_methods_and_autotune_work_in_the_interpreter(kernels):
    if version() < (3, 4):
        pytest.skip("Triton 3.3 compiles no such method, and its autotune decorator needs a GPU")
    triton, x = need("triton"), torch.randn(3, 200)

    def peak(x):
        kernels.peak_kernel[(1,)](x, y := x.new_empty(()), len(x))
        return y

    assert KernelBenchmark(peak, torch.max, (x[0, :64],)).check()
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], ["length"])(kernels.energy_kernel)
    assert KernelBenchmark(lambda x: kernels.energy(x, tuned), kernels.energy_reference, (x,)).check()
    assert (len(tuned.configs), tuned.cache) == (2, {})


def autotuned(kernel, configs, device, **options):
    """With no GPU, Triton 3.3's decorator needs a `do_bench`."""
    triton, bench = need("triton"), {"do_bench": pytest.fail} if device == "cpu" else {}
    return triton.autotune([triton.Config(each) for each in configs], ["length"], **bench, **options)(kernel)


def sum_of_squares(kernels, device, configs, allocate=torch.zeros, launches=1, **options):
    """Of small integers, so that the order of the atomic additions changes nothing."""

    def fn(x):
        total = allocate(1, device=x.device)
        for _ in range(launches):
            tuned[lambda meta: (-(-len(x) // meta["BLOCK"]),)](x, total, len(x))
        return total

    tuned = autotuned(kernels.sum_of_squares_kernel, configs, device, **options)
    x = torch.randint(1, 9, (100,), device=device).float()
    if device == "cuda":
        fn(x)  # the autotuner caches its choice, and makes no trial runs again
    return KernelBenchmark(fn, lambda x: launches * x.square().sum(0, keepdim=True), (x,)), tuned


RIGHT, WRONG = [{"BLOCK": 64}, {"BLOCK": 128}], {"BLOCK": 32, "FAULT": "short"}


def test_an_output_that_the_autotuners_trial_runs_spoil_fails(kernels, device):
    bench, tuned = sum_of_squares(kernels, device, RIGHT)
    cached = dict(tuned.cache)
    assert re.search("trial runs.*reset_to_zero or restore_value", bench.check().reason)
    assert (tuned.cache, len(tuned.configs)) == (cached, 2)


def test_reset_to_zero_does_not_stand_for_zeroing_in_later_calls(kernels, device):
    assert not sum_of_squares(kernels, device, RIGHT, torch.empty, reset_to_zero=["total_ptr"])[0].check()


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_wrong_config_of_an_autotuner_is_named(kernels, device, place):
    configs = [*RIGHT[:place], WRONG, *RIGHT[place:]]
    check = sum_of_squares(kernels, device, configs, reset_to_zero=["total_ptr"])[0].check()
    assert re.findall(r"sum_of_squares_kernel with BLOCK: (\d+), FAULT: short", check.reason) == ["32"]
    assert "BLOCK: 64" not in check.reason


@pytest.mark.parametrize("how", ["reset_to_zero", "restore_value", "pruned", "static_assert", "two launches"])
def test_right_autotuned_kernels_pass(kernels, device, how):
    configs, options = RIGHT, {"restore_value" if how == "restore_value" else "reset_to_zero": ["total_ptr"]}
    if how == "pruned":
        configs = [WRONG, *RIGHT]
        options["prune_configs_by"] = {"early_config_prune": lambda configs, arguments, **more: configs[1:]}
    elif how == "static_assert":
        configs = [{"BLOCK": 16}, *RIGHT]
    check = sum_of_squares(kernels, device, configs, launches=1 + (how == "two launches"), **options)[0].check()
    assert check, check
    assert [kernel.name for kernel in check.kernels] == ["sum_of_squares_kernel"]


@pytest.mark.parametrize("fitting", [True, False])
def test_a_config_that_is_too_large_for_the_card_is_skipped_unless_all_are(kernels, device, fitting):
    triton = need("triton")
    bench, tuned = sum_of_squares(kernels, device, RIGHT, reset_to_zero=["total_ptr"])
    large = [triton.Config(each, num_warps=64) for each in RIGHT]
    tuned.configs, tuned.cache = [large[0], *tuned.configs[:1] * fitting, large[1]], {}
    check = bench.check()
    assert check.ok == fitting, check
    assert [kernel.warps for kernel in check.kernels] == [4] if fitting else re.search("(?i)out ?of ?res", check.reason)


def test_with_gradients_the_backward_kernels_are_listed_too(kernels, device):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return kernels.queued_copy(2 * grad)

    bench = KernelBenchmark(Double.apply, lambda x: 2 * x, (torch.randn(9, device=device),))
    measurement = bench.time(gradients=True)
    assert ([kernel.name for kernel in measurement.kernels], measurement.largest.nbytes) == (["queue_kernel"], 4 * 36)


def test_a_kernel_reads_the_weights_of_a_module_among_its_arguments(kernels, device):
    def convolve(module, x, gain=1, extra_rows=0):
        return kernels.PointwiseConv.apply(x, module.weight, gain, extra_rows)

    module, x = torch.nn.Conv1d(4, 3, 1, bias=False, device=device), torch.randn(4, 50, device=device)
    bench = KernelBenchmark(convolve, lambda module, x: module(x), (module, x))
    assert (measurement := bench.time(gradients=True)), measurement
    assert measurement.check.interpreted == (device == "cpu")
    assert "The gradient of module.weight is wrong" in bench.check(gradients=True, gain=1.01).reason
    assert device == "cuda" or "4 elements past the end of weight_ptr" in bench.check(extra_rows=1).reason


def test_the_farthest_access_out_of_bounds_is_reported_whichever_program_makes_it(kernels):
    def convolve(x, weight):
        return kernels.PointwiseConv.apply(x, weight, 1, 3)

    bench = KernelBenchmark(convolve, torch.conv1d, (torch.randn(4, 11), torch.randn(3, 4, 1)))
    assert re.findall(r"(\d+) elements? past the end of (\w+)", bench.check().reason) == [
        ("12", "weight_ptr"),
        ("33", "y_ptr"),
    ]


def test_each_input_gets_the_registers_of_its_own_kernel(kernels):
    inputs = {"short": (torch.randn(64),), "long": (torch.randn(2048),)}
    check = KernelBenchmark(lambda x: kernels.centre(x, 1), lambda x: x - x.mean(), inputs).check()
    short, long = (each.kernels[0].registers for each in check.inputs.values())
    assert short < long
    assert re.findall(r"(\w+): hold_kernel.*?(\d+) registers", repr(check)) == [
        ("short", f"{short}"),
        ("long", f"{long}"),
    ]


@pytest.mark.skipif(GPU, reason="Triton finds a driver")
@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_a_profile_of_a_triton_kernel_says_that_there_is_no_gpu(kernels):
    with pytest.raises(RuntimeError, match=r"launches a Triton kernel\. Triton finds no GPU here"):
        wb.profile(kernels.snake, torch.ones(2, 9), torch.ones(2))


def test_the_interpreter_multiplies_in_tf32_where_the_card_would(kernels):
    def matmul(a, b, precision=None):
        kernels.matmul_kernel[(1,)](a, b, c := torch.empty_like(a), len(a), precision)
        return c

    args = tuple(torch.randn(2, 32, 32))
    check = (bench := KernelBenchmark(matmul, torch.mm, args)).check()
    assert "multiplies in TF32" in check.reason
    assert 1e-3 < check.error < 0.05
    assert bench.check(precision="ieee")
    assert KernelBenchmark(matmul, torch.mm, args, card="T4").check()


def test_a_sum_that_programs_share_needs_atomics(kernels):
    def reference(frames):
        return torch.nn.functional.fold(frames.T[None], (1, 32 * len(frames) + 32), (1, 64), stride=32).flatten()

    bench = KernelBenchmark(kernels.overlap_add, reference, (torch.randn(5, 64),), {"HOW": ["plain", "atomic", "lock"]})
    assert [row.ok for row in bench.sweep().rows] == [False, True, True]
    assert re.search(r"race: .*tl.load\(y_ptr \+ at\).*elements of y_ptr", bench.check().reason)


def test_tensor_descriptors_work_in_the_interpreter(kernels):
    if version() < (3, 4):
        pytest.skip("they are experimental in Triton 3.3")

    def double(x, programs=4):
        kernels.descriptor_kernel[(programs,)](x, y := torch.empty_like(x), *x.shape)
        return y

    bench = KernelBenchmark(double, lambda x: 2 * x, (torch.randn(3, 200),))
    assert (check := bench.check()), check
    assert bench.check(programs=3).where == "the last 8 samples of every row"
    assert "must be integers, and is (3.125,)" in bench.check(programs=200 / 64).reason


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_a_kernel_in_the_references_place_is_named(kernels):
    with pytest.raises(ValueError, match="are fn and reference swapped"):
        KernelBenchmark(kernels.snake_reference, kernels.snake, (torch.ones(2, 9), torch.ones(2))).check()


def test_an_autotuner_times_its_configs_without_the_checks_overhead(kernels, monkeypatch):
    from workbench.kernels._common import triton_internals

    def do_bench(call, quantiles):
        call()
        return [torch.empty(9).untyped_storage().nbytes() - len(direct)] * 3

    triton, direct, handled, redzones = need("triton"), [], [], Redzones()
    monkeypatch.setattr(triton_internals, "_jit_run", lambda *args, BLOCK, **kwargs: direct.append(BLOCK))
    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuned = triton.autotune(configs, ["length"], do_bench=do_bench)(kernels.energy_kernel)
    x = torch.ones(2, 9)
    intercept = triton_internals.intercept_launches(lambda *launch: handled.append(launch[3]["BLOCK"]))
    with intercept, PoisonedAllocations(redzones):
        tuned[(2,)](x, x, 9)
    assert (direct, handled, redzones._zones) == ([32, 64], [64], [])


@pytest.mark.parametrize(
    ("fault", "line", "words"),
    [
        ("no mask", "x = tl.load(x_ptr + at).to(tl.float32)", "loads up to 23 elements past the end of x_ptr"),
        (
            "no mask",
            "tl.store(y_ptr + at, x + square(tl.sin(alpha * x)) / alpha)",
            "stores up to 23 elements past the end of y_ptr",
        ),
        ("far", "tl.store(y_ptr + at.to(tl.int64) + (1 << 40), x)", "stores up to"),
        (
            "before",
            "x += 0 * tl.load(x_ptr + at - 2, t < length).to(tl.float32)",
            "loads up to 2 elements before the start of x_ptr",
        ),
        ("atomic", "tl.atomic_add(y_ptr + at, 0.0)", "updates up to 23 elements past the end of y_ptr"),
    ],
)
def test_an_access_out_of_bounds_is_reported_with_its_line(kernels, fault, line, words):
    number = [text.strip() for text in Path(kernels.__file__).read_text().splitlines()].index(line) + 1
    bench = snake_bench(kernels)
    assert f"line {number} of snake_kernel, `{line}`, {words}" in bench.check(FAULT=fault).reason
    assert bench.check()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_missing_mask_and_a_short_one_are_caught_on_any_device(kernels, device, axis):
    bench = snake_bench(kernels, device)
    assert bench.check()
    assert "never written in the last 3 samples of every row" in bench.check(FAULT="short").reason
    check = bench.check(FAULT="no mask", ROWS=axis)
    assert re.search("23 elements past the end", check.reason)
    assert device == "cuda" or check.where == "the first 23 samples of every row but the first"
    assert device == "cuda" or check.worst.excerpt.wrong.any(1).tolist() == [False, True, True]


def test_the_interpreter_leaves_triton_and_the_users_module_as_they_were(kernels):
    triton = need("triton")
    owners = (
        kernels,
        triton.language,
        triton.language.core,
        triton.language.tensor,
        triton.JITFunction,
        triton.runtime.driver,
    )
    snake_bench(kernels).check(BLOCK=512)  # it may import submodules
    before = [dict(vars(owner)) for owner in owners]
    assert not snake_bench(kernels).check(FAULT="no mask")
    assert all(vars(owner).keys() == saved.keys() for owner, saved in zip(owners, before, strict=True))
    assert all(vars(owner)[key] is saved[key] for owner, saved in zip(owners, before, strict=True) for key in saved)


def test_configs_that_fail_are_shown_with_their_reasons_and_the_sweep_goes_on(kernels, device):
    configs = {"BLOCK": [100, 256], "num_warps": [64, 4], "FAULT": ["short", ""]}
    sweep = snake_bench(kernels, device, configs=configs).sweep()
    assert sweep.best == {"BLOCK": 256, "num_warps": 4, "FAULT": ""}
    reasons = {tuple(row.config.values()): row.reason for row in sweep.rows if not row.ok}
    assert len(reasons) == 7
    assert re.search(r"power of 2, at `t = tl.program_id", reasons[100, 4, ""])
    assert re.search("(?i)out ?of ?resource", reasons[256, 64, ""])
    assert "never written" in reasons[256, 4, "short"]
    assert all(reason in repr(sweep) for reason in reasons.values())
    assert any(row.seconds for row in sweep.rows) == (device == "cuda")


def test_an_interpreted_kernel_gets_no_time(kernels):
    measurement = snake_bench(kernels, card="rtx 4090").time()
    assert (measurement.ok, measurement.seconds, measurement.timings) == (True, None, {})
    assert not re.search(r"\d [µm]?s\b", repr(measurement))
    assert "RTX 4090's ridge of 82, it is at best memory-bound" in measurement.limit
    assert ".target sm_89" in measurement.kernels[0].assembly


def test_spills_and_too_much_shared_memory_are_found_without_a_card(kernels):
    bench = KernelBenchmark(kernels.centre, lambda x: x - x.mean(), (torch.randn(16384),), {"num_warps": [1, 8]})
    sweep = bench.sweep()
    assert [row.spilled_bytes > 500 for row in sweep.rows] == [True, False]
    assert sweep.best == {"num_warps": 8}
    assert "hold_kernel spills" in bench.time(num_warps=1).limit
    large = KernelBenchmark(kernels.matmul, torch.mm, tuple(torch.randn(2, 256, 256).half()), card="RTX 4090")
    assert "out of resources on the RTX 4090: a program cannot have 262144 bytes of shared" in large.check().reason


def test_an_amd_card(kernels):
    if version() < (3, 4):
        pytest.skip("Triton 3.3 needs ROCm's linker")
    (kernel,) = snake_bench(kernels, card="MI300").check().kernels
    assert "global_load" in kernel.assembly or "buffer_load" in kernel.assembly
    assert (kernel.card, kernel.occupancy) == ("MI300", 1)


def test_too_many_programs_are_refused_before_any_runs(kernels, monkeypatch):
    monkeypatch.setattr(launches, "MAX_INTERPRETED_PROGRAMS", 11)
    assert "has 12 programs, and the interpreter takes 11 at most" in snake_bench(kernels).check().reason


def test_a_bare_kernel_is_refused(kernels):
    with pytest.raises(TypeError, match="needs a function that launches it"):
        KernelBenchmark(kernels.snake_kernel, kernels.snake_reference, (torch.ones(1),))


def test_it_also_works_with_the_interpreters_variable_set(kernels, python):
    script = """
        import torch, workbench as wb
        from tests.bench.kernels import snake, snake_reference
        bench = wb.bench.KernelBenchmark(snake, snake_reference, (torch.randn(2, 300), torch.ones(2)))
        print(bench.time().ok, bench.time().seconds, bench.check(FAULT="far").reason)
    """
    assert "True None Out of bounds: line" in python(script, TRITON_INTERPRET="1")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_on_a_gpu_a_function_that_captures_a_cuda_graph_passes():
    stock, mel = wb.bench.vocoder("tiny").cuda(), torch.randn(1, 100, 32, device="cuda")
    wb.accelerate(fast := copy.deepcopy(stock))
    assert (check := KernelBenchmark(fast, stock, (mel,), tolerance=1e-3).check()), check


def test_a_kernel_that_indexes_by_an_atomic_counter_is_not_replayed(kernels, device):
    measurement = KernelBenchmark(kernels.queued_copy, torch.clone, (torch.randn(50, device=device),)).time()
    assert measurement.ok, measurement
    assert "tt.atomic" in measurement.kernels[0].asm["ttir"]
    assert (bool(measurement.seconds), measurement.kernels[0].seconds) == (device == "cuda", None)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_on_a_gpu_each_kernel_is_timed_and_has_the_registers_that_the_driver_and_a_cross_compile_report(kernels):
    def twice(x, alpha):
        return kernels.snake(kernels.snake(x, alpha), alpha, BLOCK=1024)

    def reference(x, alpha):
        return kernels.snake_reference(kernels.snake_reference(x, alpha), alpha)

    args = torch.randn(96, 1 << 18, device="cuda"), torch.ones(96, device="cuda")
    measurement = KernelBenchmark(twice, reference, args).time()
    assert [kernel.programs for kernel in measurement.kernels] == [96 * 1024, 96 * 256]
    assert all(kernel.seconds for kernel in measurement.kernels)
    assert list(measurement.timings) == ["eager", "kernel", "floor"]
    x, architecture = args[0][:3, :1001].contiguous(), "sm_{}{}".format(*torch.cuda.get_device_capability())
    loaded = kernels.snake_kernel[(3, 4)](x, args[1], torch.empty_like(x), 1001, BLOCK=256, FAULT="")
    for bench in (snake_bench(kernels, "cuda"), snake_bench(kernels, card=architecture)):
        assert bench.check().kernels[0].registers == loaded.n_regs


CALCULATOR = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
  int major, minor, threads, kib, warps, registers, shared;
  while (scanf("%d %d %d %d %d %d %d", &major, &minor, &threads, &kib, &warps, &registers, &shared) == 7) {
    cudaOccDeviceProp card;
    card.computeMajor = major, card.computeMinor = minor, card.maxThreadsPerBlock = 1024, card.warpSize = 32;
    card.maxThreadsPerMultiprocessor = threads, card.regsPerBlock = card.regsPerMultiprocessor = 65536, card.numSms = 1;
    card.reservedSharedMemPerBlock = major > 7 ? 1024 : 0, card.sharedMemPerBlock = 49152;
    card.sharedMemPerMultiprocessor = 1024 * kib, card.sharedMemPerBlockOptin = 1024 * kib - (major > 7 ? 1024 : 0);
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    kernel.maxDynamicSharedSizeBytes = card.sharedMemPerBlockOptin;
    cudaOccDeviceState state;
    cudaOccResult result;
    int error = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, 32 * warps, shared);
    printf("%d\\n", error ? -error : result.activeBlocksPerMultiprocessor);
  }
}
"""


def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    headers = Path(need("triton").__file__).parent / "backends/nvidia/include"
    if version() < (3, 6):
        pytest.skip("its header is older than the newest cards")
    if not shutil.which("g++") or not (headers / "cuda_occupancy.h").exists():
        missing("this needs g++, and the CUDA headers that come with Triton")
    (tmp_path / "main.cpp").write_text(CALCULATOR)
    subprocess.run(["g++", f"-I{headers}", "main.cpp"], cwd=tmp_path, check=True)
    cases = [
        (name, limits, warps, registers, shared)
        for name, limits in cards._NVIDIA.items()
        for warps in (1, 2, 4, 8, 16, 32)
        for registers in (16, 33, 41, 64, 73, 129, 255)
        for shared in (0, 16, 5000, 33000, 65536, 101000, 200000)
    ]
    text = "\n".join(f"{n[3:-1]} {n[-1]} {32 * most} {kib} {w} {r} {s}" for n, (most, _, kib), w, r, s in cases)
    programs = subprocess.check_output([tmp_path / "a.out"], input=text, text=True).split()
    for (name, limits, *kernel), count in zip(cases, programs, strict=True):
        assert cards.nvidia_occupancy(name, *kernel)[0] == int(count) * kernel[0] / limits[0], (name, kernel)
