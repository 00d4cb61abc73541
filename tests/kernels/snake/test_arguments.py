"""Bad calls get an error that names the argument; a fallback says once why."""

import warnings

import pytest
import torch

import workbench as wb
from tests.helpers import assert_exact, each_kernel, exact, inputs
from workbench import runtime
from workbench.kernels.snake import cpu


@each_kernel
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(3, 8)}, ValueError, r"x must have shape \[batch, channels, time\], got \[3, 8\]"),
        ({"x": torch.ones(1, 3, 8, dtype=torch.int16)}, TypeError, "x must be float32"),
        ({"x": torch.ones(1, 3, 8).to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"alpha": 1.0}, TypeError, "alpha must be a torch.Tensor"),
        ({"alpha": torch.ones(8)}, ValueError, r"alpha must have shape \[3\] or \[1, 3, 1\]"),
        ({"beta": torch.ones(1, 1, 3)}, ValueError, r"beta must have shape \[3\] or \[1, 3, 1\]"),
        ({"beta": torch.ones(3, device="meta")}, ValueError, "beta must be on x's device, cpu, got meta"),
        ({"log_scale": "no"}, TypeError, "log_scale must be True or False"),
        ({"backend": "cuda"}, ValueError, "backend must be None or one of"),
        ({"config": 128}, TypeError, "config must be a dict"),
        ({"config": {"block": 1000}}, ValueError, r"config\['block'\] must be one of \[256, "),
        ({"config": {"run": 8.0}}, ValueError, r"config\['run'\] must be one of"),
        ({"config": {"warps": True}}, ValueError, r"config\['warps'\] must be one of"),
        ({"config": {"tile": 0}}, ValueError, r"config\['tile'\] must be one of"),
        ({"backend": "triton"}, RuntimeError, "backend='triton' cannot run: (it needs a GPU|triton cannot be imp)"),
        ({"backend": "numba", "x": torch.ones(1, 3, 8).double()}, RuntimeError, "cannot run: .* x is torch.float64"),
    ],
)
def test_a_bad_argument_is_named(kernel, change, error, message):
    with pytest.raises(error, match=message):
        kernel(**{"x": torch.ones(1, 3, 8), "alpha": torch.ones(3), "log_scale": True} | change)


@pytest.mark.parametrize("side", ["up", "down"])
def test_a_filter_of_the_wrong_length_is_named(side):
    with pytest.raises(ValueError, match=rf"{side} must have an even number of taps"):
        wb.alias_free_snake(*inputs((1, 3, 8)), log_scale=True, **{side: torch.ones(11)})


@each_kernel
def test_the_scale_is_never_guessed(kernel):
    with pytest.raises(TypeError, match="log_scale"):
        kernel(*inputs((1, 3, 8)))


@pytest.mark.parametrize("x", [torch.ones(1, 1, 8).expand(2, 3, 8), torch.ones(1, 12).unfold(1, 8, 2)])
def test_in_place_refuses_an_overlapping_view(x):
    with pytest.raises(ValueError, match="x must not overlap itself"):
        wb.snake(x, torch.ones(3), log_scale=False, inplace=True)


@each_kernel
def test_an_unknown_config_key_only_warns(kernel):
    given = inputs((1, 3, 8))
    with pytest.warns(UserWarning, match="'stages' is ignored"):
        y = kernel(*given, log_scale=True, config={"stages": 3})
    assert_exact(y, exact(kernel, *given, log_scale=True))


@each_kernel
def test_float64_and_meta_tensors_take_the_reference_quietly(kernel):
    given = inputs((1, 3, 8), dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(
            kernel(*given, log_scale=True), exact(kernel, *given, log_scale=True), atol=1e-13, rtol=0
        )
        assert kernel(*inputs((1, 3, 8), "meta"), log_scale=True).shape == (1, 3, 8)


def test_another_device_takes_the_reference_and_says_why():
    with pytest.warns(RuntimeWarning, match="there is no kernel for mps tensors"):
        assert runtime.select_backend(None, torch.device("mps"), torch.float32) == "torch"


def test_a_kernel_that_cannot_be_built_falls_back_and_says_why_once(monkeypatch):
    def fail(*arguments):
        raise runtime.BackendError("no C compiler")

    monkeypatch.setattr(cpu, "bind", fail)
    given = inputs((1, 3, 8))
    with pytest.warns(RuntimeWarning, match="using plain PyTorch on cpu: no C compiler") as caught:
        results = [wb.snake(*given, log_scale=True) for _ in range(3)]
    assert len(caught) == 1
    assert_exact(results[0], exact(wb.snake, *given, log_scale=True))
    with pytest.raises(RuntimeError, match="backend='numba' cannot run: no C compiler"):
        wb.snake(*given, log_scale=True, backend="numba")
