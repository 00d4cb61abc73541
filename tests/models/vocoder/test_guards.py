"""Whatever `forward` reads is guarded, or the network is not traced."""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import functools
import gc
import itertools
import os
import sys
import threading
import time
import types
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import workbench as wb
from tests.helpers import assert_near, need, needs_torchscript
from tests.models.vocoder.small import Layer, small
from workbench.graph.guards.modules import StrictGuards

GAIN, CALLS, VERBOSE, STATE = 1.0, 0, False, {"gain": 1.0, "step": 0}
THIS = sys.modules[__name__]


class Table:
    gains = {"out": 1.0}  # noqa: RUF012
    gain = 1.0


@dataclasses.dataclass(slots=True)
class Slots:
    gain: float = 1.0

    @property
    def level(self):
        return self.gain


class Callable:
    def __init__(self):
        self.gain = self.gain0 = 1.0

    def __call__(self, x):
        return x * self.gain


def _helper(x, gain=1.0, *, other=1.0):
    return x * gain * other


def _closure():
    gain = 1.0

    def double(_):
        nonlocal gain
        gain = 2.0

    return (lambda self, x: x * gain), None, double


def _imported(self, x):
    from tests.models.vocoder.test_guards import GAIN

    return x * GAIN


def _held(value, read, write):
    """The object is an attribute of the module that reads it."""
    return (lambda self, x: read(self.held, x)), value, lambda _: write(value)


def _outside(value, read, write):
    """The object is in a closure."""
    return (lambda self, x: read(value, x)), None, lambda _: write(value)


def _double(name="gain"):
    return lambda owner: setattr(owner, name, 2.0)


def _deep():
    return functools.reduce(lambda inner, _: types.SimpleNamespace(inner=[inner]), range(4), {"gain": 1.0})


def _innermost(nest):
    return nest.inner[0].inner[0].inner[0].inner[0]


def _settings():
    module = types.ModuleType("settings")
    module.gain = 1.0
    return module


def _local():
    local = threading.local()
    local.gain = 1.0
    return local


def _matched(slots, x):
    match slots:
        case Slots(gain=gain):
            return x * gain


def _memoised():
    return functools.cache(lambda: Slots(GAIN))


def _weakly():
    return weakref.ref(target := Callable()), target


OBJECTS = {  # how to make it, how forward reads it, and how it is changed
    "slots": (Slots, lambda o, x: x * o.gain, _double()),
    "a property": (Slots, lambda o, x: x * o.level, _double()),
    "a callable": (Callable, lambda o, x: o(x), _double()),
    "a computed name": (Callable, lambda o, x: x * getattr(o, f"gain{0}"), _double("gain0")),
    "a bound method": (lambda: Callable().__call__, lambda o, x: o(x), lambda o: _double()(o.__self__)),
    "a partial": (lambda: functools.partial(_helper, gain=1.0), lambda o, x: o(x), lambda o: o.keywords.update(gain=2)),
    "deep": (_deep, lambda o, x: x * _innermost(o)["gain"], lambda o: _innermost(o).update(gain=2.0)),
    "an array": (lambda: np.ones(2), lambda o, x: x * float(o[1]), lambda o: o.fill(2)),
    "a Python module": (_settings, lambda o, x: x * o.gain, _double()),
    "a new attribute": (Callable, lambda o, x: x * getattr(o, "extra", 1.0), _double("extra")),
    "a shadowed class attribute": (Table, lambda o, x: x * o.gain, _double()),
    "a UserDict": (lambda: collections.UserDict(gain=1.0), lambda o, x: x * o["gain"], lambda o: o.update(gain=2.0)),
    "a context variable": (
        lambda: contextvars.ContextVar("g", default=1.0),
        lambda o, x: x * o.get(),
        lambda o: o.set(2),
    ),
    "a polynomial": (lambda: np.poly1d([1.0, 0]), lambda o, x: x * float(o(1)), lambda o: o.__setitem__(1, 2)),
    "a shared value": (lambda: ctypes.c_double(1), lambda o, x: x * o.value, _double("value")),
    "an equal value": (lambda: Slots(1), lambda o, x: x * (1 + (o.gain is True)), lambda o: setattr(o, "gain", True)),
    "a match": (Slots, _matched, _double()),
    "a memoised result": (_memoised, lambda o, x: x * o().gain, lambda o: _double()(o())),
    "a weak reference": (_weakly, lambda o, x: x * o[0]().gain, lambda o: _double()(o[1])),
    "an event": (threading.Event, lambda o, x: x * (1 + o.is_set()), lambda o: o.set()),
    "a thread's new local": (threading.local, lambda o, x: x * getattr(o, "gain", 1.0), _double()),
    "a thread's local": (_local, lambda o, x: x * o.gain, _double()),
}
READS = {
    "a global": lambda: (lambda self, x: x * GAIN, None, lambda m: m.setattr(THIS, "GAIN", 2.0)),
    "globals()": lambda: (lambda self, x: x * globals()["GAIN"], None, lambda m: m.setattr(THIS, "GAIN", 2.0)),
    "an import": lambda: (_imported, None, lambda m: m.setattr(THIS, "GAIN", 2.0)),
    "a class attribute": lambda: (lambda self, x: x * Table.gain, None, lambda m: m.setattr(Table, "gain", 2.0)),
    "a class's dict": lambda: (
        lambda self, x: x * Table.gains["out"],
        None,
        lambda m: m.setitem(Table.gains, "out", 2),
    ),
    "a function": lambda: (lambda self, x: _helper(x), None, lambda m: m.setattr(THIS, "_helper", lambda x: 2 * x)),
    "a default": lambda: (lambda self, x: _helper(x), None, lambda m: m.setattr(_helper, "__defaults__", (2.0,))),
    "a keyword": lambda: (lambda self, x: _helper(x), None, lambda m: m.setitem(_helper.__kwdefaults__, "other", 2)),
    "torch": lambda: (lambda self, x: torch.positive(x), None, lambda m: m.setattr(torch, "positive", lambda x: 2 * x)),
    "the environment": lambda: (lambda self, x: x * int(os.getenv("GAIN", "1")), None, lambda m: m.setenv("GAIN", "2")),
    "an item": lambda: (lambda self, x: x * STATE["gain"], None, lambda m: m.setitem(STATE, "gain", 2.0)),
    "a closure": _closure,
}
for _name, (_make, *_rest) in OBJECTS.items():
    READS[f"{_name}, held"] = lambda make=_make, rest=_rest: _held(make(), *rest)
    READS[f"{_name}, outside"] = lambda make=_make, rest=_rest: _outside(make(), *rest)


class Scaled(nn.Module):
    def __init__(self, last, held=None):
        super().__init__()
        self.first, self.second, self.last, self.held = nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 3), last, held

    def forward(self, x):
        return self.last(self, self.second(self.first(x)))


@pytest.mark.parametrize("name", READS)
def test_doubling_a_gain_doubles_the_output(device, name, runs, replays, monkeypatch):
    last, held, double = READS[name]()
    model, x = Scaled(last, held).to(device), torch.randn(1, 2, 30, device=device)
    expected, patch = model(x), wb.accelerate(model)
    for _ in range(4):
        assert_near(model(x), expected, 1e-5)
    double(monkeypatch)
    assert_near(model(x), 2 * expected, 1e-5)
    assert (len(set(runs[:4])), runs[-1] is runs[0], patch.skipped) == (1, False, {})


def test_a_submodule_inside_a_cuda_graph_is_guarded_too(device, runs, replays, monkeypatch):
    large = nn.Sequential(*[nn.Identity() for _ in range(8)], Layer(lambda self, x: x * GAIN))
    model, x = Scaled(lambda self, x: self.held(x), large).to(device), torch.randn(1, 2, 30, device=device)
    expected, patch = model(x), wb.accelerate(model)
    for gain in (1.0, 1.0, 1.0, 1.0, 2.0):
        monkeypatch.setattr(THIS, "GAIN", gain)
        assert_near(model(x), gain * expected, 1e-5)
    assert ("held (Sequential)" in repr(patch), bool(replays), runs[-1] is runs[0]) == (True, True, False)


def test_what_is_not_read_may_change(runs, monkeypatch):
    state = types.SimpleNamespace(gain=1.0, step=0)
    model, x = Scaled(lambda self, x: x * state.gain * STATE["gain"]), torch.randn(1, 2, 30)
    wb.accelerate(model)
    for state.step in range(9):
        monkeypatch.setattr(THIS, "GAIN", state.step)
        monkeypatch.setitem(STATE, "step", state.step)
        state.gain = float("1")  # an equal value
        model(x)
    assert (len(runs), len(set(runs))) == (9, 1)


def test_a_global_that_changes_before_every_call_is_named(monkeypatch):
    model, x = Scaled(lambda self, x: x * GAIN), torch.randn(1, 2, 30)
    expected, found = model(x), []
    wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match="GAIN changes before every call; pass"):
        found += [monkeypatch.setattr(THIS, "GAIN", gain) or model(x) / gain for gain in range(1, 10)]
    assert_near(torch.stack(found), torch.stack([expected] * 9), 1e-5)


def _count_in_a_global(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def _writers():
    log, slots, ticks, calls = [], Slots(0), itertools.count(1), 0

    def in_slots(self, x):
        slots.gain += 1
        return x * slots.gain

    def in_a_cell(self, x):
        nonlocal calls
        calls += 1
        return x * calls

    return {
        "in CALLS": _count_in_a_global,
        "in log": lambda self, x: log.append(1) or x * len(log),
        "in gain": in_slots,
        "in calls": in_a_cell,
        "uses ticks": lambda self, x: x * next(ticks),
    }


@pytest.mark.parametrize("reason", _writers())
def test_a_write_outside_the_model_happens_once_for_each_call(reason, runs, monkeypatch):
    monkeypatch.setattr(THIS, "CALLS", 0)
    model, x = Scaled(_writers()[reason]), torch.randn(1, 2, 30)
    unscaled = model.second(model.first(x))
    wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match=f"{reason}.*; do that outside the call"):
        found = [model(x) / count for count in range(1, 5)]
    assert_near(torch.stack(found), torch.stack([unscaled] * 4), 1e-5)
    assert not runs


def _talkative(self, x):
    if VERBOSE:
        print("called")
    x = -x if self.first.bias.ndim > 1 or (CALLS > 0 and np.random.rand() < 2) else x
    return x * (2 if self.training and np.random.rand() < 2 else 1)


def test_only_lines_that_run_keep_it_from_being_traced(runs, capsys, monkeypatch):
    model, x = Scaled(_talkative).eval(), torch.randn(1, 2, 30)
    patch = wb.accelerate(model)
    monkeypatch.setattr(THIS, "VERBOSE", True)
    with pytest.warns(RuntimeWarning, match="uses print"):
        model(x), model(x)
    monkeypatch.setattr(THIS, "VERBOSE", False)
    model(x)
    assert (capsys.readouterr().out, len(runs), patch.skipped) == ("called\n" * 2, 1, {})


def test_a_clock_is_read_in_every_call(device, replays):
    clock = Layer(lambda self, x: x * 0 + time.perf_counter_ns() // 1000 % 10**7)
    model, x = Scaled(lambda self, x: self.held(x), clock).to(device), torch.randn(1, 2, 30, device=device)
    patch = wb.accelerate(model)
    assert len({model(x).max().item() for _ in range(6)}) == 6
    assert "left to PyTorch: held (Layer)" in repr(patch)


def _by_mode(self, x):
    return x * (1 + torch.is_inference_mode_enabled() + 2 * torch.is_grad_enabled())


@pytest.mark.parametrize("in_a_submodule", [False, True])
def test_a_branch_on_inference_mode_or_on_gradients(device, in_a_submodule, runs, replays):
    large = nn.Sequential(*[nn.Identity() for _ in range(8)], Layer(_by_mode))
    model = (
        Scaled((lambda self, x: self.held(x)) if in_a_submodule else _by_mode, large).to(device).requires_grad_(False)
    )
    x = torch.randn(1, 2, 30, device=device)
    expected = model(x)
    wb.accelerate(model)
    for mode, gain in [(torch.inference_mode, 2), (torch.no_grad, 1), (torch.enable_grad, 3)] * 4:
        with mode():
            assert_near(model(x), gain * expected, 1e-5)
    assert (len(runs), len(set(runs))) == (12, 3)


def test_a_branch_on_requires_grad():
    model = Scaled(lambda self, x: x * (1 + self.first.weight.requires_grad))
    expected = model(x := torch.randn(1, 2, 30))
    wb.accelerate(model)
    assert_near(model(x), expected, 1e-5)
    assert_near(model.requires_grad_(False)(x), expected / 2, 1e-5)


class SnakeWithAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, 4, 1))

    def forward(self, x):
        return x + GAIN * torch.sin(self.alpha * x) ** 2 / (self.alpha + 1e-9)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.filterwarnings("ignore:workbench.*GAIN has changed since accelerate")
def test_a_snake_that_reads_a_global(device, graphs, monkeypatch):
    stock = nn.Sequential(nn.Conv1d(2, 4, 3), SnakeWithAGlobal(), nn.Conv1d(4, 2, 3)).to(device)
    patch = wb.accelerate(fast := copy.deepcopy(stock), graphs=graphs)
    assert "1" in patch.changed
    x = torch.randn(1, 2, 30, device=device)
    for gain in (1.0, 1.0, 2.0):
        monkeypatch.setattr(THIS, "GAIN", gain)
        assert_near(fast(x), stock(x), 1e-5)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_stream_follows_a_global(accelerated, monkeypatch):
    model, x = Scaled(lambda self, x: x[..., int(GAIN) :] * GAIN), torch.randn(1, 2, 200)
    stock, stream = copy.deepcopy(model), (accelerated and wb.accelerate(model), wb.Stream(model))[1]
    for gain in (1.0, 3.0):
        monkeypatch.setattr(THIS, "GAIN", gain)
        assert_near(torch.cat([*map(stream.push, x.split(20, -1)), stream.flush()], -1), stock(x), 1e-5)


def test_a_snake_whose_helper_is_defined_again(monkeypatch):
    class Snake(SnakeWithAGlobal):
        def forward(self, x):
            return _helper(x + torch.sin(self.alpha * x) ** 2 / (self.alpha + 1e-9))

    model, x = Snake(), torch.randn(1, 4, 30)
    expected, patch = model(x), wb.accelerate(model)
    monkeypatch.setattr(THIS, "_helper", lambda x: 2 * x)
    with pytest.warns(RuntimeWarning, match="_helper has changed since accelerate"):
        assert_near(model(x), 2 * expected, 1e-5)
    assert patch.changed == [""]


def test_scipys_noise_is_drawn_in_every_call():
    model, x = Scaled(lambda self, x: x * float(stats.norm.rvs())), torch.randn(1, 2, 30)
    wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match="outside PyTorch, with scipy.stats"):
        assert len({model(x).sum().item() for _ in range(3)}) == 3


def test_einops_a_lock_and_a_first_import_are_no_obstacle(runs, tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nGAIN = torch.full((2,), 2.0).tolist()[0]\n")
    monkeypatch.syspath_prepend(tmp_path)
    rearrange, lock = need("einops").rearrange, threading.Lock()

    def last(self, x):
        import imported_late

        with lock:
            return rearrange(x, "b c t -> b (c t)") * imported_late.GAIN

    model, x = Scaled(last), torch.randn(1, 2, 30)
    patch = wb.accelerate(model)
    for _ in range(3):
        assert_near(model(x), 2 * model.second(model.first(x)).flatten(1), 1e-5)
    assert (bool(runs), patch.skipped) == (True, {})


@needs_torchscript
@pytest.mark.parametrize("body", ["x / x.size(-1) ** 0.5", "x if x.size(-1) < 40 else 2 * x"])
def test_a_scripted_helper_is_called_at_every_length(body, runs):
    helper = torch.jit.CompilationUnit(f"def helper(x):\n    return {body}\n").helper
    stock = Scaled(lambda self, x: self.held(x), Layer(lambda self, x: helper(x)))
    wb.accelerate(fast := copy.deepcopy(stock))
    for x in (torch.randn(1, 2, 30), torch.randn(1, 2, 50)):
        assert_near(fast(x), stock(x), 1e-5)
    assert len(runs) == 2


def test_a_debuggers_trace_function_is_put_back():
    model, before = Scaled(lambda self, x: x), sys.gettrace()
    wb.accelerate(model)
    sys.settrace(debugger := lambda *_: None)
    try:
        model(torch.randn(1, 2, 30))
        assert (sys.gettrace(), gc.isenabled()) == (debugger, True)
    finally:
        sys.settrace(before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("frozen", [False, True])
def test_the_older_weight_norm_keeps_its_weight_current(device, frozen):
    model, x = small(device)
    layer = nn.utils.weight_norm(model.up)
    wb.accelerate(model, frozen=frozen)
    for _ in range(3):
        (layer.weight_g if frozen else layer.weight_g.data).mul_(2)
        model(x)
        assert_near(layer.weight, layer.weight_g * layer.weight_v / layer.weight_v.norm(dim=(1, 2), keepdim=True), 1e-6)


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("cycle", [False, True])
def test_neither_a_kept_patch_nor_a_plan_keeps_a_deleted_model(accelerated, cycle):
    model = Scaled(lambda self, x: x)
    model.first.owner = [model] * cycle
    patch = wb.accelerate(model, graphs=accelerated)
    wb.run_tiled(model, torch.randn(1, 2, 300), max_frames=100), wb.Stream(model)
    held = [weakref.ref(each) for each in (model, model.first.weight)]
    del model
    gc.collect()
    assert [each() for each in held] == [None, None]
    patch.undo()


def test_a_plan_is_in_no_copy_or_pickle(tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 2, 3))
    attributes, plan = set(vars(model)), wb.Stream(model)._plan
    torch.save(model, tmp_path / "model.pt")
    assert b"workbench" not in (tmp_path / "model.pt").read_bytes()
    for other in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert wb.Stream(other)._plan is not plan
    assert (wb.Stream(model)._plan, set(vars(model))) == (plan, attributes)


EDITS = {
    "an attribute": lambda layer: setattr(layer, "gain", 3.0),
    "its __dict__": lambda layer: vars(layer).update(gain=3.0),
    "a new __dict__": lambda layer: setattr(layer, "__dict__", vars(layer) | {"gain": 3.0}),
    "a list": lambda layer: layer.gains.append(2.0),
    "an array": lambda layer: layer.array.fill(2),
    "a class attribute": lambda layer: setattr(type(layer), "shift", 1.0),
    "a hook": lambda layer: layer.register_forward_hook(print),
    "a parameter": lambda layer: setattr(layer.inner.a, "weight", nn.Parameter(torch.ones(2, 2))),
    "a parameter's data": lambda layer: setattr(layer.inner.a.weight, "data", torch.ones(2, 2)),
    "a parameter's strides": lambda layer: setattr(layer.inner.a.weight, "data", layer.inner.a.weight.data.T),
    "the order of children": lambda layer: layer.inner._modules.move_to_end("a"),
    "the mode": lambda layer: layer.eval(),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_seen_after_the_guards_have_stopped_comparing_dicts(name):
    layer = type("Layer", (nn.Module,), {"shift": 0.0})()
    layer.gain, layer.gains, layer.array, layer.inner = 1.0, [1.0], np.ones(1), nn.Sequential()
    layer.inner._modules = OrderedDict(a=nn.Linear(2, 2), b=nn.ReLU())
    guards = StrictGuards(model := nn.Sequential(layer))
    assert all(guards.check(model) for _ in range(8))
    assert (guards._writes is not None) == (sys.version_info >= (3, 12))
    EDITS[name](layer)
    assert not guards.check(model)
    assert not guards.check(model)
