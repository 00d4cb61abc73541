"""Small models, and a comparison with the stock model in float64."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import workbench as wb
from tests.helpers import assert_near
from workbench.graph.ir import tensors_in
from workbench.graph.module_state import clone_module

ROUNDS = {"cpu": 1, "cuda": 7}  # a GPU captures both passes in the first five


class Small(nn.Module):
    """Has a residual, an upsampling, and two results."""

    def __init__(self, norm=weight_norm):
        super().__init__()
        self.first, self.inner = norm(nn.Conv1d(2, 8, 3, padding=1)), norm(nn.Conv1d(8, 8, 3, padding=2, dilation=2))
        self.up, self.last = norm(nn.ConvTranspose1d(8, 4, 4, 2, 1)), norm(nn.Conv1d(4, 1, 3, padding=1))

    def forward(self, x):
        x = self.first(x)
        hidden = F.leaky_relu(self.up(F.leaky_relu(x + self.inner(F.leaky_relu(x, 0.1)), 0.1)), 0.1)
        return self.last(hidden).tanh(), hidden


class Twice(nn.Module):
    def __init__(self, inner, times=2):
        super().__init__()
        self.inner, self.times = inner, times

    def forward(self, x):
        return [self.inner(x * (1 + at)) for at in range(self.times)]


def twins(model, device):
    """Return the model in float64, the model accelerated, and its patch."""
    exact = clone_module(model, lambda _, tensor: copy.deepcopy(tensor)).to(device, torch.float64)
    return exact, model.to(device), wb.accelerate(model)


def loss_of(result):
    """Weighs every element differently, so that a gradient in the wrong place shows."""
    results = [each for each in tensors_in(result) if each.requires_grad]
    ramps = [
        torch.arange(at, at + each.numel(), device=each.device).sin().view(each.shape)
        for at, each in enumerate(results)
    ]
    return sum((each * ramp).sum() for each, ramp in zip(results, ramps, strict=True))


def assert_same_gradients(model, exact, tolerance=1e-4):
    largest = max(float(each.grad.norm()) for each in exact.parameters() if each.grad is not None)
    for (name, found), expected in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None), name
        if expected.grad is not None and expected.grad.norm() > 1e-9 * largest:  # some are zero but for rounding
            assert_near(found.grad, expected.grad, tolerance, name)


def is_trained(patch):
    return "in training: fused" in repr(patch) and not patch.skipped


def check(model, device, *shapes, rounds=None, tolerance=1e-4):
    """Compare results, gradients and buffers with float64, on new inputs in each round. Return the patch."""
    exact, model, patch = twins(model, device)
    for _ in range(rounds or ROUNDS[device]):
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        wide = [each.detach().double().requires_grad_() for each in inputs]
        model.zero_grad(), exact.zero_grad()
        found, expected = model(*inputs), exact(*wide)
        for first, second in zip(tensors_in(found), tensors_in(expected), strict=True):
            assert_near(first, second, tolerance)
            assert (first.requires_grad, first.is_contiguous()) == (second.requires_grad, second.is_contiguous())
        loss_of(found).backward(), loss_of(expected).backward()
        assert_same_gradients(model, exact, tolerance)
        for first, second in zip(inputs, wide, strict=True):
            if first.grad is not None or second.grad is not None:
                assert_near(first.grad, second.grad, tolerance, "the input")
        for first, second in zip(model.buffers(), exact.buffers(), strict=True):
            assert_near(first, second, tolerance, "a buffer")
    return patch
