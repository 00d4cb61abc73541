"""A module's state goes when its patch or the module does, and leaves no trace in copies."""

import copy
import gc
import io
import itertools
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import workbench as wb
from workbench.models.state import installed_state, state_of


def network():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 3)).requires_grad_(False)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_patch_that_is_not_undone_is_in_force(order):
    model, active = network(), {0, 1, 2}
    patches = [wb.accelerate(model) for _ in active]
    for index in order:
        assert installed_state(model).patch() is patches[max(active)]
        patches[index].undo()
        active.remove(index)
    assert (installed_state(model), type(model)) == (None, nn.Sequential)


@pytest.mark.parametrize("use", [lambda model: wb.accelerate(model).undo(), wb.Stream])
def test_a_model_that_is_stock_again_loads_with_weights_only(use):
    use(model := network())
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Sequential, nn.Conv1d, set]):
        assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is nn.Sequential


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_is_accelerated_apart_and_keeps_its_hooks(make_copy):
    wb.accelerate(model := network())
    other, calls = make_copy(model), []
    assert installed_state(other) is None
    with other.register_state_dict_post_hook(lambda *_: calls.append(1)):
        wb.accelerate(other).undo()
    other.state_dict()
    assert (calls, type(other), bool(installed_state(model))) == ([], nn.Sequential, True)


def test_a_shallow_copy_does_not_keep_the_engine():
    other = copy.copy(model := network())
    wb.accelerate(model)
    model(torch.ones(1, 2, 9))
    engine = weakref.ref(state_of(model).engine)
    del model
    gc.collect()
    assert (engine(), len(other)) == (None, 2)


def test_undo_restores_the_class_whatever_happened_meanwhile():
    (model := network()).gain = nn.Parameter(torch.ones(1))
    with wb.accelerate(model):
        model._state_dict_hooks = OrderedDict()
    assert type(model) is nn.Sequential
    with wb.accelerate(model):
        parametrize.register_parametrization(model, "gain", nn.Identity())
    parametrize.remove_parametrizations(model, "gain")
    wb.accelerate(model).undo()
    assert type(model) is nn.Sequential
