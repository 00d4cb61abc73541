"""The check must catch each way that a kernel goes wrong, say where, and pass what is right."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import each_type
from workbench.bench import KernelBenchmark, roofline
from workbench.bench.check.compare import locate
from workbench.bench.check.expected import InFloat64


def reference(x):
    return x + torch.sin(x) ** 2


def right(x):
    return (x.double() + (1 - torch.cos(2 * x.double())) / 2).to(x.dtype)


def changed(index, change):
    def fn(x):
        y = right(x)
        y[index] = change(y[index])
        return y

    return fn


def unwritten_tail(x):
    y = torch.empty_like(x)
    y[..., :-3] = right(x)[..., :-3]
    return y


def unwritten_intermediate(x):
    return unwritten_tail(x) * 1


def overwrites(x):
    y = right(x)
    x[..., 0] = 0
    return y


def fails(x):
    return x.view(7, 7)


FAULTS = {
    "is wrong in the last 3 samples of every row": changed(np.s_[..., -3:], lambda y: y + 1),
    "is wrong in the first sample of every row": changed(np.s_[..., 0], lambda y: y + 1),
    "is wrong in sample 77 of row [1, 2]": changed(np.s_[1, 2, 77], lambda y: y + 1),
    "is wrong in every sample of rows [:, 1]": changed(np.s_[:, 1], lambda y: y + 1),
    "is wrong in one sample in every 256, from 255 on, of every row": changed(np.s_[..., 255::256], lambda y: y + 1),
    "is NaN in samples 5 to 8 of rows [0, :]": changed(np.s_[0, :, 5:9], lambda y: torch.nan),
    "is infinite in the last sample of every row": changed(np.s_[..., -1], lambda y: torch.inf),
    "was never written in the last 3 samples of every row": unwritten_tail,
    "in the last 3 samples of every row": unwritten_intermediate,
    "It overwrites its input x in the first sample of every row": overwrites,
    "has shape [2, 3, 1000], and should have [2, 3, 1001]": lambda x: right(x)[..., 1:],
    "has shape [1, 2, 3, 1001]": lambda x: right(x)[None],
    "has dtype float64, and should have": lambda x: right(x).double(),
    "It returns no tensor": lambda x: None,
    "It gives 2 tensors": lambda x: (right(x), x),
    "of fails, `return x.view(7, 7)`": fails,
}


@each_type
@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_caught_located_and_not_timed(words, dtype, device):
    original = (x := torch.randn(2, 3, 1001, device=device).to(dtype)).clone()
    bench = KernelBenchmark(FAULTS[words], reference, (x,))
    check = bench.check()
    assert not check.ok
    assert words in check.reason
    assert words in repr(check)
    assert (bench.time().seconds, bench.time().timings, bench.sweep().best) == (None, {}, None)
    assert torch.equal(x, original)


@each_type
@given(shape=st.lists(st.sampled_from([1, 2, 3, 33, 100]), max_size=3), scale=st.sampled_from([1e-3, 1, 30]))
def test_another_right_formula_passes(shape, scale, dtype, device):
    x = (scale * torch.randn(shape, device=device)).to(dtype)
    check = KernelBenchmark(right, reference, (x,)).check()
    assert check.ok, check
    assert check.error == pytest.approx(float((right(x).double() - reference(x.double())).abs().max()))


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 0.025)])
def test_the_tolerance_follows_the_type(dtype, gain):
    x = torch.randn(4, 5000).to(dtype)
    assert not KernelBenchmark(lambda x: (right(x).double() * (1 + gain)).to(dtype), reference, (x,)).check()
    assert KernelBenchmark(lambda x: right(x.half()).to(dtype), reference, (x,)).check().ok == (dtype != torch.float32)


def test_a_loud_row_does_not_excuse_a_quiet_one():
    x = (torch.randn(2, 500) * torch.tensor([[100], [1]])).half()
    check = KernelBenchmark(changed(np.s_[1, -2:], lambda y: y + 0.05), reference, (x,)).check()
    assert check.where == "the last 2 samples of row [1]"


def test_silence_does_not_pass_where_eager_has_lost_its_precision():
    def oscillator(frequency):
        return frequency.cumsum(-1).sin()

    frequency = torch.full((2, 30000), 1.1).half()
    assert KernelBenchmark(lambda f: oscillator(f.double()).half(), oscillator, (frequency,)).check()
    assert "Eager is itself far" in KernelBenchmark(torch.zeros_like, oscillator, (frequency,)).check().reason


def test_an_output_that_is_only_rounding_error_can_pass():
    def centred_sum(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    assert KernelBenchmark(lambda x: x.new_zeros(len(x)), centred_sum, (torch.randn(99, 70),)).check()
    assert KernelBenchmark(torch.square, torch.square, (torch.randn(999).half() * 1e-4,)).check()


def test_a_given_tolerance_replaces_the_derived_one():
    def passes(tolerance):
        return KernelBenchmark(lambda x: right(x) + 1e-3, reference, (torch.randn(99),), tolerance=tolerance).check().ok

    assert [passes(each) for each in (None, 9e-4, 1.1e-3, lambda exact: 0.1 * exact.std())] == [
        False,
        False,
        True,
        True,
    ]


def test_integers_may_be_off_only_by_a_given_tolerance():
    def passes(tolerance):
        codes = torch.arange(9, dtype=torch.uint8) + 2
        return KernelBenchmark(lambda codes: codes - 2, torch.clone, (codes,), tolerance=tolerance).check().ok

    assert [passes(each) for each in (None, 0.5, 1, 2)] == [False, False, False, True]


def test_an_output_that_is_kept_between_calls_cannot_pass_on_its_old_values(device):
    x = torch.randn(3, 1000, device=device)
    kept = right(x)

    def fn(x, stop=-5):
        kept[:, :stop] = right(x)[:, :stop]
        return kept

    bench = KernelBenchmark(fn, reference, (x,))
    assert "never written in the last 5 samples of every row" in bench.check().reason
    assert torch.equal(kept, right(x)), "the poison must not outlast the check"
    assert bench.check(stop=None)


def test_memory_from_numba_cannot_pass_on_its_old_values():
    @numba.njit
    def double(x, skipped):
        y = np.empty_like(x)
        y[: len(x) - skipped] = 2 * x[: len(x) - skipped]
        return y

    bench = KernelBenchmark(
        lambda x, skip: double(x.numpy(), skip), lambda x: 2 * x, (torch.randn(999),), {"skip": [0, 4]}
    )
    for _ in range(5):
        assert bench.check(skip=0)
        assert bench.check(skip=4).where == "the last 4 samples"


def test_memory_that_a_custom_op_leaves_unwritten_is_caught():
    operator = torch.library.custom_op("tests::tail", unwritten_tail, mutates_args=(), schema="(Tensor x) -> Tensor")
    bench = KernelBenchmark(lambda x: operator(x) + 0, reference, (torch.randn(2, 99),))
    assert bench.check().where == "the last 3 samples of every row"


@pytest.mark.parametrize("side", ["past the end", "before the start"])
@pytest.mark.parametrize("target", ["x", "the [50] tensor that it allocates"])
@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone, lambda x: x.new_full((50,), 3)])
def test_a_native_kernel_that_overruns_a_tensor_is_caught(side, target, allocate):
    @numba.njit
    def scribble(array, index):
        np.lib.stride_tricks.as_strided(array, (2,), (4 * index,))[1] = 1

    def fn(x):
        y = allocate(x).copy_(right(x))
        scribble((x if target == "x" else y).numpy(), 52 if side == "past the end" else -1)
        return y

    assert f"writes 1 element {side} of {target}" in KernelBenchmark(fn, reference, (torch.randn(50),)).check().reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("gain", [None, 2])
def test_an_overrun_that_only_carries_a_redzones_values_along_is_caught(dtype, gain):
    def longer(tensor):
        return np.lib.stride_tricks.as_strided(tensor.numpy(), (53,), (tensor.itemsize,))

    def fn(x, out=None):
        out = torch.empty_like(x) if out is None else out
        with np.errstate(invalid="ignore"):
            longer(out)[:] = longer(x) * gain if gain else longer(x)
        return out

    def scale(x, out=None):
        return torch.mul(x, gain or 1, out=out)

    x = (9 * torch.randn(50)).to(dtype)
    for args in [(x,), (x, x.clone())] + [(x, x)] * bool(gain):
        assert "writes 3 elements past the end" in KernelBenchmark(fn, scale, args).check().reason


@pytest.mark.parametrize("gain", [None, 2])
def test_a_load_out_of_bounds_that_reaches_the_output_is_named(gain):
    def advance(x):
        beyond = torch.from_numpy(np.lib.stride_tricks.as_strided(x.numpy(), (52,), (4,)))[2:]
        return beyond * gain if gain else beyond.clone()

    check = KernelBenchmark(advance, lambda x: (gain or 1) * F.pad(x, (-2, 2)), (torch.randn(50),)).check()
    assert "depends on memory outside the inputs in the last 2 samples" in check.reason


def test_a_default_device_changes_nothing():
    x, layer = torch.randn(2, 50), torch.nn.Linear(50, 3)
    roofline._peak.cache_clear()
    with torch.device("meta"):
        bench = KernelBenchmark(right, reference, (x,))
        assert bench.check(gradients=True)
        assert bench.time().seconds
        assert wb.profile(layer, x).floor


def test_a_result_that_varies_is_caught_however_small_the_change():
    calls = itertools.count()

    def jitter(x):
        return changed(np.s_[:, 4], lambda y: y.nextafter(y + next(calls) % 2))(x)

    x = torch.randn(2, 50)
    assert "varies between runs, in sample 4 of every row" in KernelBenchmark(jitter, reference, (x,)).check().reason
    assert KernelBenchmark(jitter, reference, (x,), tolerance=1e-5).check()
    late = itertools.count()
    assert (
        "varies between runs" in KernelBenchmark(lambda x: right(x) + (next(late) == 2), reference, (x,)).check().reason
    )


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, fault):
        ctx.save_for_backward(x, gain)
        ctx.fault = fault
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        dx = torch.empty_like(x)
        grad = grad.as_strided(x.shape, x.stride()) if ctx.fault == "strides" else grad
        dx[:, int(ctx.fault == "unwritten") :] = (grad * gain)[:, int(ctx.fault == "unwritten") :]
        return dx, None if ctx.fault == "none" else (grad * x).sum(1, True) * (1.01 if ctx.fault == "gain" else 1), None


def test_gradients_are_checked_on_request(device):
    x, gain = torch.randn(3, 200, device=device), torch.randn(3, 1, device=device)
    bench = KernelBenchmark(lambda x, gain, fault="": Scale.apply(x, gain, fault), lambda x, gain: x * gain, (x, gain))
    assert bench.check(gradients=True)
    for fault, words in {
        "gain": "The gradient of gain is wrong in every sample",
        "strides": "The gradients are wrong unless the output's is contiguous",
        "none": "The gradient of gain is wrong",
        "unwritten": "The gradient of x is NaN in the first sample of every row",
    }.items():
        assert bench.check(fault=fault)
        assert words in bench.check(gradients=True, fault=fault).reason
    only_x = KernelBenchmark(bench.fn, bench.reference, (x.requires_grad_(), gain))
    assert only_x.check(gradients=True, fault="gain")
    assert x.grad is None
    assert (
        "has no gradient"
        in KernelBenchmark(lambda x: 2 * x.detach(), lambda x: 2 * x, (x,)).check(gradients=True).reason
    )


def test_the_reference_runs_in_float64_whatever_it_holds_or_makes():
    layer, x = torch.nn.Conv1d(2, 2, 301), torch.randn(1, 2, 900)

    def with_own_tensors(x):
        y = torch.zeros(1, 2, 600)
        y[:] = layer(x.float()) * torch.linspace(0, 1, 600, dtype=torch.float32)
        return y.to(x.dtype)

    exact = F.conv1d(x.double(), layer.weight.double(), layer.bias.double()) * torch.linspace(
        0, 1, 600, dtype=torch.float64
    )
    check = KernelBenchmark(with_own_tensors, with_own_tensors, (x,)).check()
    assert check.ok
    assert 0 < check.error == pytest.approx(float((with_own_tensors(x) - exact).detach().abs().max()), rel=1e-6)
    assert layer.weight.dtype == torch.float32


def test_integers_that_a_reference_turns_into_floats_become_float64():
    exact = (2.7 * torch.arange(5000, dtype=torch.float64)).sin().float()
    check = KernelBenchmark(exact.mul, lambda x: x * (2.7 * torch.arange(5000)).sin(), (torch.ones(5000),)).check()
    assert (check.ok, check.error < 1e-7, torch.get_default_dtype()) == (True, True, torch.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda index: 0.1 * index,
        lambda index: index / 3,
        lambda index: 1 / (index + 3),
        lambda index: 1.1**index,
        lambda index: index.sin(),
        lambda index: (0.3j * index).exp(),
        lambda index: (index > 3) * 0.1,
        lambda index: torch.where(index > 3, 0.1, 0.7),
        lambda index: torch.fft.rfft(index),
        lambda index: torch.tensor([0.1, 0.7]),
        lambda index: torch.full((2,), 0.1),
        lambda index: torch.arange(0, 1, 0.1),
        lambda index: torch.linspace(0, 1, 7),
        lambda index: torch.hann_window(7),
    ],
)
def test_the_float64_mode_gives_what_a_float64_default_would(make):
    with InFloat64():
        found = make(torch.arange(9))
    torch.set_default_dtype(torch.float64)
    try:
        expected = make(torch.arange(9))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-15)


def test_another_thread_sees_nothing_of_the_float64_run_or_of_the_count_of_flops():
    def state():
        return torch.get_default_dtype(), (0.1 * torch.arange(2)).dtype, torch.backends.mha.get_fastpath_enabled()

    def spy(x):
        seen.append((x.dtype, pool.submit(state).result()))
        return reference(x)

    seen = []
    with ThreadPoolExecutor(1) as pool:
        assert KernelBenchmark(right, spy, (torch.randn(50),)).check()
        roofline.count_flops(lambda: spy(torch.randn(50)))
    assert torch.float64 in [dtype for dtype, _ in seen]
    assert {each for _, each in seen} == {(torch.float32, torch.float32, True)}


def test_an_argument_may_be_written_if_the_reference_writes_it():
    x = torch.randn(2, 40)
    original = x.clone()
    assert KernelBenchmark(lambda x: x.add_(x), lambda x: x.mul_(2), (x,)).time().seconds
    assert "overwrites" in KernelBenchmark(lambda x: x.add_(x), lambda x: 2 * x, (x,)).check().reason
    assert torch.equal(x, original)

    def into(x, out, stop=None):
        out[:, :stop] = 2 * x[:, :stop]

    bench = KernelBenchmark(into, into, (x, 2 * x))  # `out` holds the right values from the start
    assert bench.check()
    for fn, returning in itertools.product([into, lambda x, out: out.copy_(2 * x)], repeat=2):
        assert KernelBenchmark(fn, returning, (x, 2 * x)).check()
    assert not KernelBenchmark(lambda x: 2 * x, lambda x: x.mul_(2), (x,)).check()
    assert "out was never written in the last 2 samples of every row" in bench.check(stop=-2).reason


def test_inputs_keep_their_layout_and_any_kind_of_output_is_compared():
    base, seen = torch.randn(6, 50), []
    args = (base.T, base[:, 1::2], base[0].expand(3, 50), base[0, :0], base[0, 3], [base, base], 7, "text")

    def layout(args):
        return [(t.shape, t.stride(), t.data_ptr() % 16) for t in args[:3]], args[5][0] is args[5][1], args[6:]

    def many(*args):
        seen.append(layout(args))
        return {"a": args[0].argmax(1), "b": (torch.fft.rfft(args[1]), args[2] > 0, args[3]), "c": args[4].item()}

    assert KernelBenchmark(many, many, args).check()
    assert seen[-1] == seen[0] == layout(args)
    for wrong in (lambda x: x.argmin(1), lambda x: x.argmax(1).int()):
        assert not KernelBenchmark(wrong, lambda x: x.argmax(1), (base,)).check()
    assert not KernelBenchmark(lambda x: torch.fft.rfft(x).conj(), torch.fft.rfft, (base,)).check()


def test_nan_and_infinity_are_right_only_where_the_reference_has_them():
    x = torch.tensor([-1.0, 0, 1, 2])
    assert KernelBenchmark(lambda x: x.log2() * np.log(2), torch.log, (x,)).check()
    for wrong in (lambda x: x.log().nan_to_num(0, 0, -torch.inf), lambda x: x.log().nan_to_num(torch.nan, 0, 0)):
        assert not KernelBenchmark(wrong, torch.log, (x,)).check()
    assert KernelBenchmark(torch.exp, torch.exp, (torch.tensor([1.0, 20]).half(),)).check()


def test_a_function_may_allocate_under_vmap():
    fn = torch.vmap(lambda row: right(row.clone()) + torch.zeros_like(row))
    assert (check := KernelBenchmark(fn, reference, (torch.randn(3, 9),)).check()), check


def test_every_input_is_checked_and_named():
    def whole_blocks(x):
        return right(x) * (torch.arange(x.shape[-1]) < x.shape[-1] // 64 * 64)

    check = KernelBenchmark(
        whole_blocks, reference, {"even": (torch.randn(2, 128),), "odd": (torch.randn(2, 131),)}
    ).check()
    assert {label: (each.ok, each.where) for label, each in check.inputs.items()} == {
        "even": (True, ""),
        "odd": (False, "the last 3 samples of every row"),
    }
    assert check.reason.startswith("odd: ")


def test_a_compiled_function_is_checked_as_compiled_and_is_compiled_once():
    graphs = []

    def off_by_one(graph, examples):
        graphs.append(graph)
        return lambda *args: [y + (len(graphs) == 2) for y in graph(*args)]

    for passes in (True, False):
        torch.compiler.reset()
        bench = KernelBenchmark(torch.compile(reference, backend=off_by_one), reference, (torch.randn(50),))
        assert [bench.check().ok, bench.check().ok] == [passes] * 2
    assert len(graphs) == 2


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_our_own_function_passes_in_any_mode_and_no_setting_changes(mode, device):
    def fn(x, alpha, backend=None):
        return wb.alias_free_snake(x, alpha, log_scale=True, backend=backend)

    with mode():
        args = torch.randn(1, 2, 999, device=device), torch.nn.Parameter(torch.zeros(2, device=device))
        before = torch.get_rng_state(), torch.is_grad_enabled()
        bench = KernelBenchmark(fn, lambda x, alpha: fn(x, alpha, "torch"), args)
        assert bench.check(gradients=True)
        assert bench.time().seconds
        assert (torch.equal(torch.get_rng_state(), before[0]), torch.is_grad_enabled()) == (True, before[1])
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fn": 3}, "fn must be a function"),
        ({"inputs": (1, 2)}, "inputs must be a tuple of arguments with a tensor"),
        ({"inputs": {}}, "inputs must be a tuple"),
        ({"inputs": {"a": (torch.ones(1, device="meta"),)}}, r"inputs\['a'\] must hold dense tensors"),
        ({"configs": [{"a": 1}]}, "configs must be a dict"),
        ({"configs": {"BLOCK": []}}, "has no values"),
        ({"configs": {"BLOCK": [1]}}, "fn takes only"),
        ({"tolerance": -1}, "tolerance must be a number"),
        ({"card": "Voodoo"}, "card must be one of"),
        ({"rate": 16}, "samples per second"),
        ({"reference": fails}, "the reference cannot be used.*of fails"),
        ({"reference": lambda x: x + torch.rand(3)}, "its result is random"),
        ({"reference": lambda x, y: x, "inputs": {"x": torch.ones(1)}}, "labels and tuples, and not keywords"),
        ({"reference": lambda x: None}, "it returns no tensor"),
        ({"reference": lambda x: x * torch.nan}, "NaN throughout"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KernelBenchmark(**{"fn": right, "reference": reference, "inputs": (torch.ones(3),)} | changes).check()


@given(st.integers(2, 400), st.data())
def test_one_run_is_located_exactly(length, data):
    start = data.draw(st.integers(0, length - 1))
    end = data.draw(st.integers(start + 1, length))
    wrong, said = np.zeros((3, length), bool), np.zeros(length, bool)
    wrong[:, start:end] = True
    words = locate(wrong).removesuffix(" of every row")
    numbers = [int(number) for number in re.findall(r"\d+", words)] or [1]
    if "first" in words or "last" in words:
        said[np.s_[: numbers[0]] if "first" in words else np.s_[-numbers[0] :]] = True
    else:
        said[np.s_[numbers[0] : numbers[-1] + 1] if words.startswith("sample") else np.s_[:]] = True
    assert said[start:end].all(), words
    assert said.sum() <= 1.05 * (end - start), words


@given(st.lists(st.integers(1, 6), max_size=4), st.floats(0.01, 1), st.integers(0, 99))
def test_any_mask_gets_a_description(shape, density, seed):
    wrong = np.array(np.random.default_rng(seed).random(shape) < density)
    wrong.flat[seed % wrong.size] = True
    assert re.search("sample|value", locate(wrong))


def test_both_edges_and_a_flat_tail_are_located():
    wrong = np.zeros((4, 100), bool)
    wrong[:, :5] = wrong[:, -6:] = True
    assert locate(wrong) == "the first 5 samples and the last 6 samples of every row"
    assert locate(np.arange(400).reshape(4, 100) >= 256) == "the last 144 samples of the flattened tensor"


def test_rows_that_are_wrong_in_different_places_are_not_each_given_their_sum():
    wrong = np.zeros((3, 100), bool)
    wrong[0, :11] = wrong[1, :6] = wrong[2, :8] = True
    assert locate(wrong) == "25 samples in all, within the first 11 samples of every row"
