"""`replace` puts a function in place of a layer, in a stock model and in an accelerated one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.helpers import assert_near, need
from tests.models.vocoder.small import Small, small
from workbench import runtime
from workbench.graph import ops
from workbench.kernels._common import cdiv
from workbench.kernels._common.torch_internals import dynamo
from workbench.models.replacement.arguments import Arguments

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def with_elu(device):
    return small(device, lambda self, x: self.conv(self.elu(self.conv(x))), elu=nn.ELU())


def doubled_by_hook(model, name, x):
    """The oracle: the stock model, in which PyTorch's own hook doubles that layer's output."""
    stock = copy.deepcopy(model)
    stock.get_submodule(name).register_forward_hook(lambda module, args, y: 2 * y)
    return stock(x)


def double(module, x):
    return 2 * module(x)


def launch_double(x, y):
    """It reads a size before it does anything that a trace cannot record, and passes that to a compiled kernel."""
    total = x.numel()
    if x.is_cpu:
        if type(total) is not int:
            raise TypeError("Triton would refuse this size")
        np.multiply(x.detach().numpy(), 2, out=y.detach().numpy())
    else:
        from tests.bench.kernels import double_kernel

        double_kernel[(cdiv(total, 256),)](x.contiguous(), y, total, 256)
    return y


def double_outside_pytorch(module, x):
    return launch_double(own := module(x), x.new_zeros(own.shape))


@pytest.mark.parametrize("name", ["elu", "conv", "act", "act.act"])
@pytest.mark.parametrize("fn", [double, double_outside_pytorch])
@pytest.mark.parametrize("first", ["replace", "accelerate"])
def test_it_holds_under_cuda_graphs_in_either_order(device, replays, runs, name, fn, first):
    model, x = with_elu(device)
    stock, expected = model(x), doubled_by_hook(model, name, x)
    if first == "accelerate":
        wb.accelerate(model)
        for _ in range(3):
            model(x)
    patch = wb.replace(model, name, fn)
    if first == "replace":
        wb.accelerate(model)
    runs.clear()
    replays.clear()
    for scale in (0.5, -1, 2):
        model(scale * x)
    assert_near(model(x), expected, 1e-5)
    assert len(runs) == 4
    assert replays
    assert (patch.changed, str(patch).splitlines()[1]) == ([name], f"  {name}: calls {fn.__name__}")

    patch.undo()
    assert_near(model(x), stock, 1e-5)
    targets = [node.target for node in runs[-1].graph.calls]
    assert (targets.count(ops.alias_free_snake), targets.count(ops.convolve)) == (1, 4)


@pytest.mark.parametrize("name", ["", "act", "act.act", "act.upsample"])
def test_it_outlasts_the_undo_of_accelerate_and_the_reverse(device, kernel_calls, name):
    model, x = with_elu(device)
    classes, expected = list(map(type, model.modules())), doubled_by_hook(model, name, x)
    accelerated = wb.accelerate(model, graphs=False)
    replaced = wb.replace(model, name, double)
    assert_near(model(x), expected, 1e-5)
    accelerated.undo()
    assert_near(model(x), expected, 1e-5)
    with wb.accelerate(model, graphs=False):
        assert_near(model(x), expected, 1e-5)
        replaced.undo()
        kernel_calls.clear()
        model(x)
        assert len(kernel_calls) == 1
    assert list(map(type, model.modules())) == classes


def test_the_latest_replacement_is_in_force():
    model, x = nn.Sequential(nn.Identity()), torch.ones(1)
    patches = [wb.replace(model, nn.Identity, lambda module, x, k=k: k * module(x)) for k in (2, 3, 5)]
    found = [model(x).item()]
    for index in (1, 2, 0):
        patches[index].undo()
        found.append(model(x).item())
    assert found == [5, 5, 2, 1]
    assert type(model[0]) is nn.Identity


GAIN = 2.0


def test_a_graph_follows_what_the_function_reads(device, runs, monkeypatch):
    model, x = with_elu(device)
    stock, expected, gain = model(x), doubled_by_hook(model, "conv", x), 1.0
    wb.accelerate(model)
    wb.replace(model, "conv", lambda module, x: module(x) * (gain * GAIN))
    assert_near(model(x), expected, 1e-5)
    gain = 0.5
    assert_near(model(x), stock, 1e-5)
    monkeypatch.setitem(globals(), "GAIN", 4.0)
    assert_near(model(x), expected, 1e-5)
    assert len(set(runs)) == 3


def test_a_function_with_a_side_effect_runs_once_a_call_and_the_graph_returns_after_it(device, runs):
    model, x = with_elu(device)
    wb.accelerate(model)
    seen = []
    with (
        wb.replace(model, nn.ELU, lambda module, x: seen.append(module) or module(x)),
        pytest.warns(RuntimeWarning, match="seen"),
    ):
        _ = [model(x) for _ in range(5)]
    assert seen == [model.elu] * 5
    for _ in range(5):  # more traces in a row than a model that changes by itself is given
        model(x)
        with wb.replace(model, nn.ELU, double):
            model(x)
    assert len(runs) == 10


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad * context.saved_tensors[0]


@torch.enable_grad()
def test_it_trains(device):
    model, x = with_elu(device)
    stock = copy.deepcopy(model)
    stock.elu.forward = torch.square
    wb.accelerate(model)
    wb.replace(model, nn.ELU, lambda module, x: Square.apply(x))
    for each in (model, stock):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda module, x: module(x).detach(),
        lambda module, x: launch_double(x, x),
        lambda module, x: launch_double(x, x.clone()),
        lambda module, x: x + launch_double(x, torch.empty_like(x)),
    ],
)
@torch.enable_grad()
def test_a_kernel_with_no_gradient_runs_forward_and_fails_backward(device, fn):
    model = nn.Sequential(nn.Linear(2, 2), nn.ELU(), nn.ReLU(inplace=True)).to(device)
    wb.replace(model, nn.ELU, fn)
    y = model(x := torch.ones(2, device=device, requires_grad=True))
    with torch.no_grad():
        assert torch.equal(y, model(x))
    with pytest.raises(RuntimeError, match="replaces ELU has no gradient"):
        (x + y).sum().backward()  # the skip connection would hide it


class Recomputed(torch.autograd.Function):
    """A kernel for the forward pass, and the module's own code for the backward pass."""

    @staticmethod
    def forward(context, module, x):
        context.module = module
        context.save_for_backward(x)
        return launch_double(own := module(x), torch.empty_like(own))

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return None, 2 * torch.autograd.grad(context.module(x), x, grad)[0]


def straight_through(module, x):
    with torch.no_grad():
        doubled = double_outside_pytorch(module, x)
    return double(module, x) + (doubled - double(module, x)).detach()


WITH_GRADIENTS = {
    "recomputed": Recomputed.apply,
    "straight through": straight_through,
    "our kernel": lambda module, x: 2 * wb.snake(module(x), x.new_zeros(x.shape[1]), log_scale=False),
    "reentrant checkpoint": lambda module, x: 2 * checkpoint(module, x, use_reentrant=True),
    "checkpoint": lambda module, x: checkpoint(lambda x: 2 * module(x).clone(), x, use_reentrant=False),
}


@pytest.mark.parametrize(
    ("name", "reentrant"), [(name, None) for name in WITH_GRADIENTS] + [("recomputed", False), ("recomputed", True)]
)
@torch.enable_grad()
def test_the_backward_pass_may_call_the_module(device, name, reentrant):
    """With `reentrant`, the model is under a checkpoint too, whose recomputation must call the function."""
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh()).to(device)
    x = torch.randn(1, 2, 9, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(doubled_by_hook(model, "1", x).square().sum(), x)
    wb.replace(model, nn.Tanh, WITH_GRADIENTS[name])
    (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)).square().sum().backward()
    assert_near(x.grad, expected, 1e-5)


def test_a_kernel_that_overwrites_its_input_is_not_traced(device):
    model, x = small(device, lambda self, x: self.conv(self.elu(h := self.conv(x))) + h, elu=nn.ELU(inplace=True))
    wb.replace(model, "elu", lambda module, x: launch_double(x, x))
    expected = model(x)
    wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match="elu modifies its argument in place"):
        assert_near(model(x), expected, 1e-5)


def test_pytorchs_fused_transformer_layer_does_not_skip_it():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(1, 5, 8)
    stock, expected = model(x), doubled_by_hook(model, "linear1", x)
    with wb.replace(model, "linear1", double):
        assert_near(model(x), expected, 1e-5)
    assert torch.equal(model(x), stock)


@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_the_function_sees_current_weights_and_copies_run_their_own_code(device, weight_norm):
    model, x = with_elu(device)
    weight_norm(model.conv)
    model(x)
    wb.accelerate(model)
    wb.replace(model, "conv", lambda module, x: 2 * functional.conv1d(x, module.weight, module.bias, padding=1))
    model(x)
    for parameter in model.conv.parameters():
        parameter.mul_(0.5)
    assert_near(model(x), doubled_by_hook(model, "conv", x), 1e-5)


def test_hooks_run_once_and_a_pickle_is_stock():
    model, x = nn.Sequential(nn.Identity()), torch.ones(1)
    with model[0].register_forward_hook(lambda module, args, y: y + 10):
        wb.replace(model, "0", double)
        assert model(x).item() == 12
    assert (model[0].forward(x).item(), pickle.loads(pickle.dumps(model))(x).item()) == (2, 1)


def test_a_parametrization_that_comes_later_keeps_it_until_the_undo():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    stock = model(x)
    with wb.replace(model, nn.Linear, double):
        parametrizations.weight_norm(model[0])
        assert_near(model(x), 2 * stock, 1e-6)
    assert_near(model(x), stock, 1e-6)


def test_a_compiled_model_follows_it_with_no_graph_break():
    config, name = dynamo().config, "use_recursive_dict_tags_for_guards"  # it is on by default in torch 2.11
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ELU()), torch.randn(2)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with config.patch({name: True} if hasattr(config, name) else {}):
        stock, _ = compiled(x), compiled(x)
        with wb.replace(model, nn.ELU, double):
            assert_near(compiled(x), 2 * stock, 1e-6)
        assert_near(compiled(x), stock, 1e-6)


@pytest.mark.parametrize("fn", [double, double_outside_pytorch])
@pytest.mark.filterwarnings("ignore:workbench. each push recomputes")
def test_a_stream_uses_it(device, fn):
    model = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.ELU(), nn.Conv1d(4, 1, 5, padding=2)).to(device)
    expected = doubled_by_hook(model, "1", x := torch.randn(1, 2, 60, device=device))
    wb.accelerate(model)
    wb.Stream(model).push(x)
    wb.replace(model, nn.ELU, fn)
    stream = wb.Stream(model)
    assert_near(torch.cat([*map(stream.push, x.split(20, -1)), stream.flush()], -1), expected, 1e-5)


def test_a_profile_shows_it(device):
    model, x = with_elu(device)
    with wb.replace(model, "conv", double_outside_pytorch):
        rows = {row.name: row for row in wb.profile(model, x).layers}
    assert (rows["conv"].note, rows["conv"].calls) == ("replaced: it calls your function", 2)
    assert rows["conv"].flops >= 2 * 2 * 2 * 4 * 4 * 3 * 45


class Attention(nn.Module):
    def forward(self, x, mask=None, scale=1.0, cache=None, *, window=3, **others):
        raise AssertionError


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((), {"x": 1, "cache": None, "mask": None, "extra": None}, ((1,), {})),
        ((1, None), {}, ((1,), {})),
        ((1,), {"scale": 1.0}, ((1, None, 1.0), {})),
        ((1,), {"cache": 4, "window": None, "extra": 5}, ((1, None, 1.0, 4), {"window": None, "extra": 5})),
        ((1, 2, None), {}, ((1, 2, None), {})),
    ],
)
def test_keywords_arrive_by_position(args, kwargs, expected):
    assert Arguments(Attention.forward).fit(args, kwargs) == expected
    model = Attention()
    wb.replace(model, "", lambda module, a, b, c, d, **kwargs: (a, b, c, d))
    assert model(*args, **kwargs) == (*expected[0], *(1, None, 1.0, None)[len(expected[0]) :])


def test_a_function_that_takes_keywords_gets_those_beyond_its_own_parameters():
    wb.replace(model := Attention(), "", lambda module, signal, **kwargs: (signal, kwargs))
    assert model(x=1, scale=2, cache=None) == (1, {"scale": 2})
    wb.replace(model, "", lambda module, *args: args)
    with pytest.raises(TypeError, match=r"with the keywords \['window'\]; give your function \*\*kwargs"):
        model(1, window=5)


@pytest.mark.parametrize(
    ("layer", "fn", "error", "message"),
    [
        ("pots", double, ValueError, "no module named 'pots'; did you mean 'post'"),
        ("ELU", double, ValueError, "pass the class itself"),
        (nn.GELU, double, ValueError, "the model has no GELU"),
        (type("Small", (nn.Module,), {}), double, ValueError, "another class of that name"),
        (nn.ELU(), double, TypeError, "or a module's name, got ELU"),
        ("elu", None, TypeError, "fn must be a function"),
        ("blocks", double, ValueError, "blocks is a ModuleList, which has no forward"),
        (nn.Conv1d, double, ValueError, "post has a forward set on the instance"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(layer, fn, error, message):
    model = Small(elu=nn.ELU(), blocks=nn.ModuleList())
    model.post.forward, classes = model.post.forward, list(map(type, model.modules()))
    with pytest.raises(error, match=message):
        wb.replace(model, layer, fn)
    assert list(map(type, model.modules())) == classes


def test_a_triton_kernel_with_no_gpu_says_so():
    need("triton")
    if torch.cuda.is_available() or runtime.interpreting():
        pytest.skip("Triton can launch here")
    from tests.bench.kernels import energy

    wb.replace(model := nn.ELU(), "", lambda module, x: energy(x))
    with pytest.raises(RuntimeError, match="Triton finds no GPU here"):
        model(torch.ones(2, 8))
