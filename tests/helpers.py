"""An oracle in float64 that shares no code with the package, and small things that many tests need."""

import contextlib
import importlib
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import signal

import workbench as wb
from workbench import runtime

BIGVGAN = signal.firwin(12, 0.5, window=("kaiser", signal.kaiser_beta(2.285 * 5 * np.pi * 4 * 0.3 + 7.95)))

each_kernel = pytest.mark.parametrize("kernel", [wb.snake, wb.alias_free_snake], ids=["plain", "alias_free"])
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has dropped script, trace, save and load
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def missing(reason):
    """Skip, except in CI, which installs all that the tests need. Its oldest libraries lack the newer models."""
    too_new = re.search(r"No module named '(transformers\.models|diffusers\.\w+)\.", str(reason))
    required = os.environ.get("CI") and not (too_new and os.environ.get("CI_VARIANT") == "oldest")
    (pytest.fail if required else pytest.skip)(str(reason))


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        missing(f"{module} cannot be imported: {error}")


@contextlib.contextmanager
def never_rewinding():
    """Fails if the global generator's state is set, which would make another thread draw the same numbers twice."""
    error = AssertionError("the global random generator was rewound")
    with contextlib.ExitStack() as stack:
        for module in (torch, torch.random, torch.cuda):
            stack.enter_context(mock.patch.object(module, "set_rng_state", side_effect=error))
        yield


def _array(tensor):
    return tensor.detach().cpu().double().numpy()


def exact(kernel, x, alpha, beta=None, *, log_scale, up=None, down=None, ratio=2, causal=False):
    x, alpha, beta = _array(x), _array(alpha).reshape(-1, 1), _array(alpha if beta is None else beta).reshape(-1, 1)
    if log_scale:
        alpha, beta = np.exp(alpha), np.exp(beta)
    if kernel is wb.snake:
        return torch.from_numpy(x + np.sin(alpha * x) ** 2 / (beta + 1e-9))
    up, down = (BIGVGAN if taps is None else _array(taps).ravel() for taps in (up, down))
    length, pad = x.shape[-1], len(up) if causal is True else len(up) // ratio - 1
    first = ratio * pad + (0 if causal is True else (len(up) - ratio) // 2)
    u = ratio * signal.upfirdn(up, np.pad(x, [(0, 0), (0, 0), (pad, pad)], "edge"), up=ratio)
    u, before = u[..., first : first + ratio * length], len(down) - 1 if causal else len(down) // 2 - 1
    activated = u + np.sin(alpha * u) ** 2 / (beta + 1e-9)
    padded = np.pad(activated, [(0, 0), (0, 0), (before, len(down) - 1 - before)], "edge")
    return torch.from_numpy(np.lib.stride_tricks.sliding_window_view(padded, len(down), -1)[..., ::ratio, :] @ down)


def assert_exact(y, expected):
    """Within 1e-5, and one rounding to the storage type. Triton's interpreter truncates to bfloat16."""
    steps = 1 if y.dtype == torch.bfloat16 and runtime.interpreting() else 0.5
    rounding = 0 if y.dtype == torch.float32 else steps * torch.finfo(y.dtype).eps
    torch.testing.assert_close(y.detach().cpu().double(), expected, atol=1e-5, rtol=rounding)


def assert_near(found, expected, tolerance, name=""):
    """Within a share of the norm."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape, name
    error, size = (found - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"{name} is off by {error / size:.2g} of its norm"


def inputs(shape, device="cpu", dtype=torch.float32):
    """x, and the logarithms of α and β."""
    alpha, beta = 0.4 * torch.randn(2, shape[1])
    return torch.randn(shape).to(device, dtype), alpha.to(device, copy=True), beta.to(device, copy=True)


def in_matrix(*values, **options):
    """Parameters that only `./run test -m matrix` runs."""
    return [pytest.param(value, marks=pytest.mark.matrix, **options) for value in values]
