"""The one walker over a module's state: a clone is isolated, guards notice an edit, and an edit can be undone."""

import copy
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from workbench.graph.guards.modules import StrictGuards
from workbench.graph.module_state import IsolatedClone, restored

EDITS = {
    "an attribute": lambda m: setattr(m, "gain", 2),
    "a new attribute": lambda m: setattr(m[0], "cache", 1),
    "a list in a tuple": lambda m: m.pair[0].append(1),
    "a tensor in a list": lambda m: m.tensors.__setitem__(0, m.tensors[0].clone()),
    "an ordered dict": lambda m: m.table.pop("a"),
    "a set": lambda m: m.seen.add(2),
    "a deque in a shared config": lambda m: m[0].config.audio.history.append(1),
    "a config that refers to itself": lambda m: setattr(m.config.own, "rate", 8000),
    "a buffer": lambda m: setattr(m, "count", m.count + 1),
}


def build():
    model = nn.Sequential(nn.Identity())
    model.config = model[0].config = SimpleNamespace(rate=16000, audio=SimpleNamespace(history=deque()))
    model.config.own = SimpleNamespace(rate=1, parent=model.config)
    model.gain, model.pair, model.tensors, model.table, model.seen = 1, ([], 2), [torch.ones(1)], OrderedDict(a=1), {1}
    model.register_buffer("count", torch.zeros(()))
    return model


def shown(model):
    return repr([{key: value for key, value in vars(part).items() if key != "_modules"} for part in model.modules()])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit(edit):
    guards, before = StrictGuards(model := build()), shown(model)
    clone = IsolatedClone(model, lambda name, tensor: tensor.clone()).module
    edit(clone), edit(expected := copy.deepcopy(model))
    assert (shown(clone), shown(model), guards.check(model)) == (shown(expected), before, True)
    with restored(model.modules()):
        edit(model)
        assert not guards.check(model)
    assert (shown(model), guards.check(model)) == (before, True)


def test_values_are_restored_only_if_tensors_are_given():
    model = build()
    with restored(model.modules(), model.buffers()):
        model.count.add_(1), model.tensors[0].resize_(3).zero_()
    assert (model.count.item(), model.tensors[0].tolist()) == (0, [1])
    with restored(model.modules()):
        model.count.add_(1)
    assert model.count.item() == 1
