"""The routes of `wb.linear`, and the pass for PyTorch."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from whisper.model import ResidualAttentionBlock

import workbench as wb
from tests.conftest import GPU
from tests.helpers import assert_near
from tests.speech import random_whisper
from workbench import runtime
from workbench.dispatch import fx
from workbench.kernels import linear
from workbench.kernels.linear import MAX_GEMV_ROWS

KERNEL = GPU and not runtime.import_problem("triton")


@pytest.fixture
def launches(monkeypatch):
    """The rows of each call that reaches our kernel."""
    seen, real = [], linear.KERNEL.module

    class Counted:
        def run(x, *rest):
            seen.append(x.shape[:-1].numel())
            return real("triton" if x.is_cuda else "numba").run(x, *rest)

    monkeypatch.setattr(linear.KERNEL, "module", lambda *_: Counted)
    return seen


@pytest.mark.filterwarnings("ignore:workbench. using plain")
def test_few_rows_take_the_kernel_and_all_else_the_library(device, launches):
    weight = torch.randn(8, 16, device=device)
    most = MAX_GEMV_ROWS if device == "cuda" else linear.MAX_CPU_ROWS
    for rows in (1, most, most + 1, 100):
        wb.linear(torch.randn(rows, 1, 16, device=device), weight)
    assert launches == ([1, most] if device == "cpu" or KERNEL else [])


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_gradients(activation, device):
    shapes = (1, 5), (3, 5), (3,), (1, 3)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]

    def function(x, weight, bias, residual):
        return wb.linear(x, weight, bias, activation=activation, residual=residual)

    assert torch.autograd.gradcheck(function, tensors)
    singles = [tensor.detach().float().requires_grad_() for tensor in tensors]
    for found, expected in zip(*(torch.autograd.grad(function(*t).sum(), t) for t in (singles, tensors)), strict=True):
        assert_near(found, expected, 1e-5)


def test_under_autocast_compile_and_vmap(device):
    x, weight = torch.randn(1, 16, device=device), torch.randn(8, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert wb.linear(x, weight).dtype == torch.bfloat16
    assert_near(torch.compile(wb.linear, fullgraph=True, backend="eager")(x, weight), x @ weight.T, 1e-6)
    assert_near(torch.vmap(wb.linear, (0, None))(x, weight), x @ weight.T, 1e-6)


def test_with_cublaslt_off_the_epilogues_give_the_same_function(python):
    script = """
        import torch, workbench as wb
        x, weight, bias = torch.randn(9, 32), torch.randn(16, 32) / 4, torch.randn(16)
        with wb.compat.simulate_zluda() if not torch.cuda.is_available() else torch.no_grad():
            with wb.compat.apply("zluda", quiet=True):
                for name in ("relu", "gelu", "gelu_tanh"):
                    y = wb.linear(x.cuda(), weight.cuda(), bias.cuda(), activation=name).cpu()
                    assert (y - wb.linear(x.double(), weight, bias, activation=name)).abs().max() < 1e-5, name
        print("done")
    """
    assert "done" in python(script)


X, W = torch.ones(2, 4), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: wb.linear(X, W.T), ValueError, r"weight \[N, K\], got \[2, 4\] and \[4, 3\]"),
        (lambda: wb.linear(X.long(), W), TypeError, "x must be float32"),
        (lambda: wb.linear(X, W, X[0]), ValueError, r"bias must have shape \[3\], got \[4\]"),
        (lambda: wb.linear(X, W, residual=W[:, 0]), ValueError, r"residual must have shape \[2, 3\]"),
        (lambda: wb.linear(X, W.to("meta")), ValueError, "weight must be on x's device, cpu, got meta"),
        (lambda: wb.linear(X, W, activation=functional.gelu), ValueError, "activation must be one of"),
        (lambda: wb.linear(X, nn.Parameter(W), backend="triton"), RuntimeError, "cannot run under autograd"),
        (lambda: wb.linear(X, W, config={"outputs": 3}), ValueError, "must be one of"),
        (lambda: wb.dispatch_blas(len, X), TypeError, "must be a torch.nn.Module"),
        (lambda: wb.dispatch_blas(nn.Linear(5, 5), X), ValueError, "Linear cannot be captured"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.filterwarnings("ignore:workbench. using plain")
def test_a_whisper_block_is_planned_through_its_casts_and_serves_other_sizes(device, launches):
    block = ResidualAttentionBlock(64, 2, cross_attention=True).to(device)
    x, audio = torch.randn(1, 1, 64, device=device).half(), torch.randn(1, 30, 64, device=device).half()
    fast = wb.dispatch_blas(block, x, audio)
    plan = {product.name: product for product in fast.plan.on("cuda") if "attention" not in product.name}
    assert len(plan) == 10 == len(fast.plan) - 2
    assert (plan["mlp.0"].shape, plan["mlp.0"].fused) == ((1, 64, 256), ("cast", "bias", "gelu"))
    assert plan["attn.out"].fused == plan["mlp.2"].fused == ("cast", "bias", "residual")
    assert plan["attn.key"].fused == ("cast",)
    if KERNEL or not GPU:
        assert {name for name in plan if plan[name].route == "library"} == {"cross_attn.key", "cross_attn.value"}
    assert {product.route for product in fast.plan.on("cpu")} == {"library"}
    assert "to" not in [node.label for node in fast.plan._after]
    assert all("mlp.0" in shown and "1 × 64 → 256" in shown for shown in (str(fast.plan), fast.plan._repr_html_()))

    with torch.no_grad():
        fast(x, audio)
        assert len(launches) == sum(product.route == "kernel" for product in fast.plan)
        for batch, length in [(1, 1), (2, 1), (3, 5), (7, 2), (4, 9)]:
            x, audio = torch.randn(batch, length, 64, device=device), torch.randn(batch, 30, 64, device=device)
            assert_near(fast(x.half(), audio.half()), block(x, audio), 2e-3)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(6, 6)

    def forward(self, x):
        return self.function(x, self.layer, self.layer.weight, self.layer.bias)


def used_twice(x, layer, w, b):
    y = layer(x)
    return y.relu() + y


def changed_between(x, layer, w, b):
    y = layer(x := x.clone())
    x.mul_(2)
    return y + x


def added_into_another(x, layer, w, b):
    view = (x := x.clone()).view(-1)
    x += layer(x.clone())
    return view


def written_after_its_cast(x, layer, w, b):
    cast = (half := w.half()).float()
    half.zero_()
    return x @ cast


FORMULAS = [
    (lambda x, layer, w, b: functional.silu(x @ w.T + b) + x, [("bias", "silu", "residual")]),
    (lambda x, layer, w, b: torch.addmm(b, x, w.t()).relu_(), [("bias", "relu")]),
    (lambda x, layer, w, b: functional.gelu(torch.mm(x, w), approximate="tanh"), [("gelu_tanh",)]),
    (lambda x, layer, w, b: functional.linear(x, weight=w, bias=b).add_(x), [("bias", "residual")]),
    (lambda x, layer, w, b: layer(x) + layer(layer(x)), [("bias",), ("bias",), ("bias", "residual")]),
    (lambda x, layer, w, b: (layer(x) + x).relu(), [("bias", "residual")]),
    (lambda x, layer, w, b: (x @ w.T).relu() + b, [("relu",)]),
    (lambda x, layer, w, b: functional.linear(x, w.half().float()), [("cast",)]),
    (lambda x, layer, w, b: torch.add(layer(x), x, alpha=2), [("bias",)]),
    (lambda x, layer, w, b: x[:1] + layer(x), [("bias",)]),
    (lambda x, layer, w, b: x.double() + layer(x) + 1, [("bias",)]),
    (lambda x, layer, w, b: torch.addmm(b, x, w, beta=0.5), [()]),
    (lambda x, layer, w, b: torch.einsum("ij,kj->ik", x, w) @ b, [(), ()]),
    (lambda x, layer, w, b: x[None] @ w[None], [()]),
    (lambda x, layer, w, b: x.sin(), []),
    (written_after_its_cast, [()]),
    (used_twice, [("bias",)]),
    (changed_between, [("bias",)]),
    (added_into_another, [("bias",)]),
]


@pytest.mark.filterwarnings("ignore:workbench. using plain")
@pytest.mark.parametrize(("function", "fused"), FORMULAS, ids=range(len(FORMULAS)))
@torch.no_grad()
def test_only_what_is_safe_is_fused_and_the_result_is_the_same(function, fused, device):
    module = Formula(function).to(device)
    fast = wb.dispatch_blas(module, torch.randn(3, 6, device=device))
    assert [product.fused for product in fast.plan] == fused
    for rows in (3, 1, 6):
        x = torch.randn(rows, 6, device=device)
        torch.testing.assert_close(fast(x), module(x))


def test_it_shares_weights_and_mode_trains_and_saves_as_the_original():
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4))
    before, x = copy.deepcopy(module), torch.randn(5, 4)
    fast = wb.dispatch_blas(module, x)
    torch.testing.assert_close(fast.state_dict(), before.state_dict())  # the example was not run
    for each in (fast, before):
        each(x).pow(3).sum().backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
        each.eval().double()
    torch.testing.assert_close(module.state_dict(), before.state_dict())
    torch.testing.assert_close(fast(x.double()), before(x.double()))
    assert not module.training
    assert b"workbench" not in pickle.dumps(fast)
    assert type(copy.deepcopy(fast)) is nn.Sequential
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(x.double().T)


@pytest.mark.filterwarnings("ignore:workbench. using plain")
@torch.no_grad()
def test_whispers_decoder_is_routed_at_each_length_whatever_was_dispatched_before(monkeypatch):
    wb.dispatch_blas(nn.Linear(8, 8), torch.randn(4, 8))
    decoder, audio = random_whisper(n_text_layer=1).decoder, torch.randn(1, 9, 32)
    fast, captures = wb.dispatch_blas(decoder, torch.ones(1, 3).long(), audio), []
    assert fast.plan[-1].shape == (3, 32, 51865)
    monkeypatch.setattr(fx, "rewrite", lambda graph, rewrite=fx.rewrite: captures.append(rewrite(graph)))
    with warnings.catch_warnings(action="ignore"):  # Whisper's is_causal cannot take a symbolic length
        for length in (3, 4, 5, 5, 5):
            tokens = torch.randint(999, (1, length))
            assert_near(fast(tokens, audio), decoder(tokens, audio), 1e-5)
    assert 2 <= len(captures) <= 3


@torch.no_grad()
def test_hooks_that_come_later_are_followed():
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    (fast := wb.dispatch_blas(module, X))(X)
    for hook in (
        lambda: module[0].register_forward_hook(lambda *a: -a[2]),
        lambda: module.register_forward_pre_hook(lambda _, a: -3 * a[0]),
    ):
        before, _ = fast(X), hook()
        assert not torch.equal(module(X), before)
        torch.testing.assert_close(fast(X), module(X))


@torch.no_grad()
def test_compiled_exported_and_whole_layer_modules_have_plans():
    module = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    exported = torch.export.export(module, (X,)).module()
    for hooks in (exported._forward_pre_hooks, exported._forward_hooks):
        hooks.clear()  # checks of the inputs, which torch 2.7's Dynamo cannot follow
    for wrapped in (torch.compile(module, backend="eager"), exported):
        fast = wb.dispatch_blas(wrapped, X)
        assert [product.fused for product in fast.plan] == [("bias", "gelu")]
        torch.testing.assert_close(fast(X), module(X))
    torch.testing.assert_close(torch.compile(fast, backend="eager", fullgraph=True)(X), module(X))
    assert type(wb.dispatch_blas(module, X)._replicate_for_data_parallel()) is nn.Sequential
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    for training in (True, False):
        first = wb.dispatch_blas(layer.train(training), torch.randn(2, 50, 16)).plan[0]
        assert (first.shape, first.reason) == ((100, 16, 16), "PyTorch runs the whole layer at once")


class Branching(nn.Linear):
    def forward(self, x, look=True):
        self.bias.data.add_(1)
        if look and x.sum() > 0:
            return x
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:workbench. too late")
def test_a_module_that_cannot_be_captured_is_named_and_left_as_it_was():
    bias = (module := Branching(4, 4)).bias.clone()
    with wb.compat.apply("zluda", quiet=True), pytest.raises(ValueError, match=r"Branching cannot.*x\.sum\(\) > 0"):
        wb.dispatch_blas(module, X)
    assert torch.equal(module.bias, bias)


@torch.no_grad()
def test_a_later_call_that_cannot_be_captured_runs_the_original_once():
    bias = (module := Branching(4, 4)).bias.clone()
    fast = wb.dispatch_blas(module, X, False)
    with pytest.warns(RuntimeWarning, match="Branching runs as it was"):
        assert fast(X, look=True) is X
    assert torch.equal(module.bias, bias + 1)
    for _ in range(3):  # it tries fixed sizes once, and then stops capturing
        assert fast(X, look=True) is X
    torch.testing.assert_close(module.bias, bias + 4)
