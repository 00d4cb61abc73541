"""What people do with models still works on an accelerated one."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import workbench as wb
from tests import zoo
from tests.helpers import HAS_TORCHSCRIPT, assert_near, need, needs_torchscript
from workbench.kernels.snake import op

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:workbench.*it is called under")


@pytest.fixture
def pair(device):
    """A stock model, an accelerated copy and an input."""
    stock = nn.Sequential(nn.Conv1d(3, 3, 3), zoo.activation(), zoo.activation().act, zoo.activation()).to(device)
    fused = copy.deepcopy(stock)
    assert len(wb.accelerate(fused).changed) == 3
    return stock, fused, torch.randn(2, 3, 40, device=device)


@torch.no_grad()
@pytest.mark.parametrize("assign", [False, True])
def test_it_follows_new_weights_and_filters(pair, assign, kernel_calls):
    stock, fused, x = pair
    fused(x)
    for tensor in stock.state_dict().values():
        tensor.mul_(1 + 0.3 * torch.rand_like(tensor))
    fused.load_state_dict(stock.state_dict(), assign=assign)
    assert_near(fused(x), stock(x), 1e-5)
    assert len(kernel_calls) == 6


@torch.no_grad()
def test_calls_that_differ_in_one_way_are_not_confused(device):
    module = zoo.activation().to(device)
    wb.accelerate(module)
    memory = torch.randn(1000, device=device)
    whole = memory[:600].view(2, 3, 100)
    views = [whole, memory[1:601].view(2, 3, 100), memory[:900].view(2, 3, 150)[..., :100], whole[:1], whole * 2]
    results = [(x, module(x)) for view in views for x in (whole, view, view)]
    for x, y in results:
        assert_near(y, module.forward(x), 1e-6)


class Recorder(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen += (function,)
        return function(*args, **kwargs or {})


def without_beta():
    return zoo.randomised(need("bigvgan.activations").Snake(3))


@pytest.mark.parametrize("make", [zoo.activation, without_beta])
def test_a_repeated_call_uses_the_cached_launch_until_anything_changes(device, make, monkeypatch):
    module, x = make().to(device), torch.randn(2, 3, 40, device=device)
    wb.accelerate(module)
    uncached, call = [], op.call
    monkeypatch.setattr(op, "call", lambda *arguments: uncached.append(1) or call(*arguments))
    with torch.no_grad():
        first, second = module(x), module(2 * x)
        assert len(uncached) == 1
        assert_near(first, module.forward(x), 1e-6)
        assert_near(second, module.forward(2 * x), 1e-6)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype):
                assert module(x).dtype == module.forward(x).dtype
        module(x)
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent is not None
        if HAS_TORCHSCRIPT:
            assert_near(torch.jit.trace(module, x, check_trace=False)(2 * x), second, 1e-6)
        with pytest.warns(RuntimeWarning, match="hooked"):  # FX patches nn.Module.__call__ while it traces
            assert_near(make_fx(module)(x)(2 * x), second, 1e-6)
        module(x)
        with Recorder() as recorder:
            module(x)
        assert torch.ops.workbench.snake.default in recorder.seen
        module(x)
    assert module(x).requires_grad
    assert not module.requires_grad_(False)(x).requires_grad
    assert module(x.requires_grad_()).requires_grad


@pytest.mark.filterwarnings("ignore:workbench.*no kernel for torch.float64")
@torch.no_grad()
def test_moving_between_types_and_devices(pair):
    stock, fused, x = pair
    for where, tolerance in [(torch.float64, 1e-12), (torch.bfloat16, 0.03), ("cpu", 0.03), (torch.float32, 1e-5)]:
        x = x.to(where)
        assert_near(fused.to(where)(x), stock.to(where)(x), tolerance)


def test_training(pair):
    *models, x = pair
    for model in models:
        optimiser = torch.optim.SGD(model.train().parameters(), lr=0.1)
        for _ in range(5):
            optimiser.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), atol=1e-5, rtol=0)


def test_selective_checkpointing_from_the_first_call(pair):
    stock, fused, x = pair

    def keep_convolutions():
        return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])

    for model in (fused, stock):
        checkpoint(model, x, use_reentrant=False, context_fn=keep_convolutions).square().sum().backward()
    assert_near(fused[0].weight.grad, stock[0].weight.grad, 1e-4)


def test_a_frozen_snake_allows_an_in_place_residual(pair):
    *models, x = pair
    slopes = []
    for model in models:
        hidden = x.requires_grad_() * 1
        hidden += model[2].requires_grad_(False)(hidden)
        slopes += torch.autograd.grad(hidden.sum(), x)
    assert_near(*slopes, 1e-5)


def test_an_input_made_in_inference_mode(pair):
    stock, fused, x = pair
    with torch.inference_mode():
        x = x.clone()
    assert_near(fused[1](x), stock[1](x), 1e-5)


@torch.no_grad()
def test_storages_stay_resizable(pair):
    _, fused, x = pair
    y = fused[1](x)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, y, *fused.state_dict().values()))


def test_a_saved_model_names_nothing_of_ours(pair, kernel_calls):
    stock, fused, x = pair
    torch.save(fused, file := io.BytesIO())
    assert b"workbench" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [type(module) for module in loaded.modules()] == [type(module) for module in stock.modules()]
    assert_near(loaded(x), stock(x), 1e-6)
    fused(x)
    assert len(kernel_calls) == 3, "saving must not undo it"


@torch.no_grad()
def test_a_deep_copy_is_a_stock_model_with_its_own_weights(pair):
    stock, fused, x = pair
    clone = copy.deepcopy(fused)
    fused[1].act.alpha.add_(1)
    assert type(clone[1]) is type(stock[1])
    assert_near(clone(x), stock(x), 1e-6)


def test_a_data_parallel_replica_uses_its_own_weights(pair, kernel_calls):
    stock, fused, x = pair
    if x.is_cuda:
        replica = nn.parallel.replicate(fused, [0])[0][2]
    else:
        replica = fused[2]._replicate_for_data_parallel()
        replica.beta = fused[2].beta * 1
    replica.alpha = fused[2].alpha + 1
    stock[2].alpha.data += 1
    assert_near(replica(x), stock[2](x), 1e-6)
    assert len(kernel_calls) == 1


def test_functional_call(pair):
    stock, fused, x = pair
    weights = {name: tensor + 0.1 for name, tensor in stock.named_parameters()}
    assert_near(*(torch.func.functional_call(model, weights, x) for model in (fused, stock)), 1e-5)
    slopes = [torch.func.grad(lambda x, model=model: model(x).sum())(x) for model in (fused, stock)]
    assert_near(*slopes, 1e-5)


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_compile_with_a_full_graph(pair, inductor, kernel_calls):
    stock, fused, x = pair
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="inductor" if inductor else "aot_eager")
    for given in (x, x[..., :33].clone()):
        assert_near(compiled(given), stock(given), 1e-5)
    assert len(kernel_calls) == 6
    for model in (compiled, stock):
        model(x).square().sum().backward()
    for (name, ours), theirs in zip(fused.named_parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-4, name)


def test_compiling_an_activation_by_itself(pair):
    stock, fused, x = pair
    torch.compiler.reset()
    assert_near(torch.compile(fused[1], fullgraph=True, backend="aot_eager")(x), stock[1](x), 1e-6)


@pytest.mark.parametrize("strict", [False, True])
def test_export(pair, strict):
    stock, fused, x = pair
    program = torch.export.export(fused, (x,), strict=strict)
    assert not [node for node in program.graph.nodes if "workbench" in str(node.target)]
    assert_near(program.module()(2 * x), stock(2 * x), 1e-5)


@torch.no_grad()
def test_tracing(pair):
    stock, fused, x = pair
    if HAS_TORCHSCRIPT:
        assert_near(torch.jit.trace(fused, x)(2 * x), stock(2 * x), 1e-5)
    with pytest.warns(RuntimeWarning, match="something other than one tensor"):
        symbolic = torch.fx.symbolic_trace(fused[2:3])  # BigVGAN's resamplers never could be traced so
    assert_near(symbolic(x), stock[2](x), 1e-5)


@needs_torchscript
def test_torchscript():
    model = nn.Sequential(zoo.randomised(need("snac.layers").Snake1d(3)))
    x = torch.randn(2, 3, 9)
    expected = model(x)
    wb.accelerate(model)
    scripted = torch.jit.script(model)
    assert_near(scripted(x), expected, 1e-6)
    assert wb.accelerate(scripted).skipped == {
        "0": "it is compiled with TorchScript; accelerate the unscripted model instead"
    }


def test_save_pretrained(tmp_path):
    model, x = zoo.build("Qwen2.5-Omni")
    expected = model(x)
    wb.accelerate(model)
    model.save_pretrained(tmp_path)
    assert_near(type(model).from_pretrained(tmp_path)(x), expected, 1e-5)


def test_accelerating_before_the_weights_exist(pair, kernel_calls):
    stock, _, x = pair
    empty = copy.deepcopy(stock).to("meta")
    wb.accelerate(empty)
    empty.to_empty(device=x.device).load_state_dict(stock.state_dict())
    assert_near(empty(x), stock(x), 1e-5)
    assert len(kernel_calls) == 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@torch.no_grad()
def test_the_newest_config_holds_and_patches_undo_in_any_order(order, kernel_calls):
    module, x, tiles = zoo.activation(), torch.randn(1, 3, 9), [32, 64, 128]
    stock = type(module)
    patches = [wb.accelerate(module, config={"alias_free_snake": {"tile": tile}}, graphs=False) for tile in tiles]
    assert isinstance(module, stock)
    for done, index in enumerate(order):
        module(x)
        assert kernel_calls[-1] == {"tile": tiles[max(order[done:])]}
        patches[index].undo()
        patches[index].undo()
    assert type(module) is stock


@pytest.mark.parametrize("reason", ["float64", "hook"])
def test_declining_the_kernel_is_no_graph_break(device, reason):
    module, x = zoo.activation().to(device), torch.randn(2, 3, 9, device=device)
    wb.accelerate(module)
    if reason == "hook":
        module.act.register_forward_hook(lambda *given: 2 * given[2])
    else:
        module, x = module.double(), x.double()
    torch.compiler.reset()
    assert_near(torch.compile(lambda x: module(x), fullgraph=True, backend="eager")(x), module.forward(x), 1e-6)
