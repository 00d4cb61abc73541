"""A module among a benchmark's arguments, as when a kernel stands in for one layer of a model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from workbench.bench import KernelBenchmark


def call(module, x):
    return module(x)


def convolve(module, x, bias_gradient=1):
    bias = bias_gradient * module.bias + (1 - bias_gradient) * module.bias.detach()
    return F.conv1d(x, module.weight, bias)


def test_the_reference_gets_a_float64_copy_and_the_weights_count_as_bytes(device):
    def reference(module, x):
        seen.add((module.weight.dtype, x.dtype))
        return module(x)

    module, x, seen = nn.Conv1d(4, 6, 3, device=device), torch.randn(1, 4, 20, device=device), set()
    measurement = KernelBenchmark(convolve, reference, {"conv": (module, x)}).time()
    assert (measurement.ok, seen) == (True, {(torch.float32,) * 2, (torch.float64,) * 2})
    assert measurement.largest.nbytes == 4 * (6 * 4 * 3 + 6 + 4 * 20 + 6 * 18)


def test_the_gradients_of_the_parameters_are_checked_unless_they_are_frozen(device):
    module, x = nn.Conv1d(4, 6, 3, device=device), torch.randn(1, 4, 20, device=device)
    bench = KernelBenchmark(convolve, call, (module, x), {"bias_gradient": [1, 0]})
    assert [row.ok for row in bench.sweep().rows] == [True, True]
    assert [row.ok for row in bench.sweep(gradients=True).rows] == [True, False]
    assert "The gradient of module.bias is wrong" in bench.check(gradients=True, bias_gradient=0).reason
    module.bias.requires_grad_(False)
    assert KernelBenchmark(convolve, call, (module, x)).check(gradients=True, bias_gradient=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_kernel_may_read_a_weight_that_weight_norm_computes(weight_norm):
    bench = KernelBenchmark(convolve, call, (weight_norm(nn.Conv1d(4, 6, 3)), torch.randn(1, 4, 20)))
    assert (measurement := bench.time(gradients=True)), measurement


@pytest.mark.parametrize("gradients", [False, True])
def test_the_users_module_is_never_changed(gradients):
    def untidy(module, x):
        module.calls.append(1)
        module.packed = module[0].weight.detach().clone()
        return module(x)

    module, x = nn.Sequential(nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6)), torch.randn(2, 4, 20)
    module.calls = []
    before = copy.deepcopy(module.state_dict())
    assert (measurement := KernelBenchmark(untidy, call, (module, x)).time(gradients=gradients)), measurement
    check = KernelBenchmark(lambda m, x: (m(x), m[0].weight.data.zero_())[0], call, (module, x)).check()
    assert "overwrites its input module.0.weight" in check.reason
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert (module.calls, hasattr(module, "packed"), x.requires_grad) == ([], False, False)
    assert all(each.grad is None for each in module.parameters())
