"""Tensors that are no parameters: windows from outside the model, scalars, and the state of spectral norm."""

import functools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import workbench as wb
from tests.models.training.common import ROUNDS, Small, check, is_trained, loss_of
from tests.models.training.test_graphs import Around
from tests.models.training.test_loops import batch, real_and_generated, train_both
from workbench.bench import adversarial

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
WINDOWS = {"hann": torch.hann_window(7)}


@functools.lru_cache
def cached_window(device):
    return torch.hann_window(7, device=device)


@pytest.mark.parametrize(
    "window",
    [lambda x: WINDOWS["hann"], lambda x: cached_window(x.device), lambda x: torch.from_numpy(np.hanning(7))],
    ids=["a global", "a cached one", "from NumPy"],
)
def test_a_window_from_outside_the_model(device, window):
    assert is_trained(check(Around(lambda m, x: x * window(x).to(x)), device, (2, 16, 7)))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_window_and_a_scalar_that_the_loop_changes(device, is_in_place, monkeypatch):
    def loop(model):
        for _ in range(ROUNDS[device]):
            loss_of(model(torch.randn(2, 16, 7).to(model.gain))).backward()
        if not is_in_place:
            model.level = model.level + 1
        if model.gain.dtype == torch.float32:  # the second of two models, which share the tensors
            WINDOWS["hann"] = WINDOWS["hann"].add_(1) if is_in_place else WINDOWS["hann"] + 1
            model.level.add_(is_in_place)

    monkeypatch.setitem(WINDOWS, "hann", torch.hann_window(7, device=device))
    (model := Around(lambda m, x: x * WINDOWS["hann"] * m.level)).level = torch.tensor(0.5)
    assert is_trained(train_both(model, device, loop))


def test_a_discriminator_may_hold_its_window_as_a_frozen_parameter(device):
    (model := adversarial.Period(2, 1)).window = nn.Parameter(torch.ones(5), requires_grad=False)
    assert is_trained(check(model, device, (2, 1, 20)))


def test_a_weak_proxy_of_the_model_as_lightning_keeps(device):
    patch = wb.accelerate(model := Small().to(device))
    model.helpers = [weakref.proxy(model)]
    real_and_generated(model)
    assert is_trained(patch)
    assert model(batch(model))[0].requires_grad


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_iterates_in_a_layer_whose_result_is_dropped(device, norm):
    norm((model := Around(lambda m, x: [m.other(x), x][1])).other)
    with torch.no_grad():
        for parameter in model.other.parameters():
            parameter.normal_()
    assert is_trained(check(model, device, (2, 16, 7)))


def test_two_spectral_norms_on_one_weight_run_as_they_are(device):
    model = Small(lambda layer: parametrizations.spectral_norm(parametrizations.spectral_norm(layer)))
    with pytest.warns(RuntimeWarning, match="two spectral norms"):
        train_both(model, device, real_and_generated)
