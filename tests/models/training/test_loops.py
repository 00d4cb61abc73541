"""What training loops do works as on the stock model. On a GPU, each loop runs until both passes are replayed."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.helpers import assert_near
from tests.models.training.common import ROUNDS, Small, assert_same_gradients, is_trained, loss_of, twins
from workbench.bench import adversarial
from workbench.graph.ir import tensors_in
from workbench.graph.training import captures
from workbench.graph.training.engine import TrainingEngine
from workbench.models.vocoder import training

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def batch(model, size=2, length=9):
    weight = next(model.parameters())
    return torch.randn(size, 2, length).to(weight)


def real_and_generated(model):
    first, second = model(batch(model)), model(batch(model))
    (loss_of(first) - 2 * loss_of(second)).backward()


def many_calls(model):
    sum(loss_of(model(batch(model))) for _ in range(captures.MAX_ARENAS + 2)).backward()


def its_own_result(model):
    wave = model(batch(model))[0].view(2, 2, 9)
    (loss_of(model(wave)) + loss_of(model(wave.detach()))).backward()


def accumulation(model):
    for _ in range(3):
        loss_of(model(batch(model))).backward()


def retained(model):
    wave, hidden = model(batch(model))
    loss_of(wave).backward(retain_graph=True)
    loss_of(model(batch(model))).backward()
    loss_of(hidden).backward()


def frozen_in_turn(model):
    for layer in (model.first, model.last, model.inner):
        layer.requires_grad_(False)
        loss_of(model(batch(model))).backward()
        layer.requires_grad_(True)


def only_the_input(model):
    model.requires_grad_(False)
    loss_of(model(x := batch(model).requires_grad_())).backward()
    model.requires_grad_(True)
    loss_of(model(x.grad)).backward()


def clipped(model):
    loss_of(model(batch(model))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def checkpointed(model):
    for reentrant in (True, False):
        loss_of(checkpoint(model, batch(model).requires_grad_(), use_reentrant=reentrant)).backward()


def offloaded(model):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(batch(model)))
    (loss + loss_of(model(batch(model)))).backward()


def other_sizes(model):
    for size, length in ((2, 9), (2, 9), (1, 9), (2, 14)):
        loss_of(model(batch(model, size, length))).backward()


def validation(model):
    loss = loss_of(model(batch(model)))
    for mode in (False, True):
        with torch.no_grad():
            score = model.train(mode)(batch(model))[1].mean().cos()
        loss = loss * score
    loss.backward()


def gradient_penalty(model):
    x = batch(model).requires_grad_()
    (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
    slope.square().sum().backward()


def written_result(model):
    wave, hidden = model(batch(model))
    loss_of([wave, hidden.clone().mul_(2)]).backward()
    loss_of(model(batch(model))[1].mul_(3)).backward()


def weight_decay_in_the_loss(model):
    (loss_of(model(batch(model))) + model.inner.weight.abs().sum()).backward()


def a_hook_on_a_parameter(model):
    with model.last.bias.register_hook(lambda grad: 2 * grad):
        loss_of(model(batch(model))).backward()
        gradient_penalty(model)


def ema_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9).add_(0.01)
    loss_of(model(batch(model))).backward()


def resumed(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    ema_through_data(model)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    loss_of(model(batch(model))).backward()


def a_viewed_input(model):
    (x := batch(model).requires_grad_()).register_hook(lambda grad: grad.view(-1).flip(0).view_as(grad))
    loss_of(model(x)).backward()
    loss_of(model(x.grad)).backward()


def unfrozen_before_the_backward_pass(model):
    model.inner.requires_grad_(False)
    result = model(x := batch(model).requires_grad_())[0]
    model.inner.requires_grad_(True)
    torch.autograd.grad(loss_of(result), x, create_graph=True)[0].square().sum().backward()


LOOPS = [
    *(real_and_generated, many_calls, its_own_result, accumulation, retained, frozen_in_turn, only_the_input, clipped),
    *(checkpointed, offloaded, other_sizes, validation, gradient_penalty, written_result, weight_decay_in_the_loss),
    *(a_hook_on_a_parameter, ema_through_data, resumed, a_viewed_input, unfrozen_before_the_backward_pass),
]


def train_both(model, device, loop):
    exact, model, patch = twins(model, device)
    for step in range(ROUNDS[device] + 1):
        for each in (exact, model):
            torch.manual_seed(step)
            each.zero_grad()
            loop(each)
        assert_same_gradients(model, exact)
        with torch.no_grad():
            for found, expected in zip(model.parameters(), exact.parameters(), strict=True):
                if expected.grad is not None:
                    expected.copy_(found.sub_(expected.grad.sign(), alpha=0.01))
    return patch


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gets_the_stock_gradients(device, loop):
    assert not train_both(Small(), device, loop).skipped


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("loop", [real_and_generated, gradient_penalty, weight_decay_in_the_loss])
def test_the_other_norms_in_a_loop(device, loop, norm):
    assert is_trained(train_both(Small(norm), device, loop))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Small(), Small()

    def forward(self, x):
        return self.left(x), self.right(x)


def test_results_that_share_no_layer_each_get_a_backward_pass(device):
    train_both(Branches(), device, lambda model: [loss_of(part).backward() for part in model(batch(model))])


def test_a_result_without_a_gradient_leaves_its_weights_without_one_and_their_hooks_uncalled(device):
    def loop(model):
        bias, calls = model.right.last.bias, []
        with bias.register_hook(lambda grad: 2 * grad), bias.register_post_accumulate_grad_hook(calls.append):
            for side in (0, 1, 0):
                model.zero_grad()
                loss_of(model(batch(model))[side]).backward()
        assert len(calls) == 1

    train_both(Branches(), device, loop)


def test_an_adaptive_loss_weight_reads_the_gradient_of_the_older_weight_norms_weight(device):
    def loop(model):
        loss = loss_of(model(batch(model)))
        slopes = torch.autograd.grad(loss, [model.inner.weight, model.last.bias], retain_graph=True)
        (loss * loss_of([each.requires_grad_() for each in slopes]).detach()).backward()

    assert is_trained(train_both(Small(nn.utils.weight_norm), device, loop))


@pytest.mark.parametrize(
    ("norm", "ask"),
    [(nn.utils.spectral_norm, torch.autograd.grad), (nn.utils.weight_norm, lambda loss, weight: weight.retain_grad())],
)
def test_any_other_gradient_of_such_a_weight_is_an_error(device, norm, ask):
    wb.accelerate(model := Small(norm).to(device))
    loss = loss_of(model(batch(model)))
    with pytest.raises(RuntimeError, match="keeps no gradient of `weight`"):
        ask(loss, model.inner.weight)


def test_the_older_spectral_norm_is_validated_without_a_warning(device):
    assert is_trained(train_both(Small(nn.utils.spectral_norm), device, lambda m: [validation(m), accumulation(m)]))


class Noisy(Small):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def forward(self, x):
        return super().forward(self.noise(x))


@pytest.mark.parametrize("noise", [lambda x: x * torch.randn_like(x), F.dropout], ids=["randn", "dropout"])
@pytest.mark.parametrize("loop", [real_and_generated, gradient_penalty])
def test_a_seed_gives_the_stock_noise(device, loop, noise):
    stock = copy.deepcopy(model := Noisy(noise).to(device))
    patch = wb.accelerate(model)
    for step in range(ROUNDS[device]):
        for each in (stock, model):
            torch.manual_seed(step)
            loop(each)
        assert_same_gradients(model, stock)
    assert is_trained(patch)


def test_results_and_gradients_that_are_kept_are_never_overwritten(device):
    wb.accelerate(model := Small().to(device))
    kept = []
    for _ in range(ROUNDS[device] + 2):
        results = model(x := batch(model).requires_grad_())
        tensors = *results, *torch.autograd.grad(loss_of(results), [x, *model.parameters()])
        kept += [(each, each.clone()) for each in tensors]
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_weight_that_changes_before_the_backward_pass_gives_no_wrong_gradient(device, is_frozen):
    """A GPU's backward pass reads the copy of the weight that the forward pass has made. A CPU has none."""
    wb.accelerate(model := Small(lambda layer: layer).to(device))
    model.inner.requires_grad_(not is_frozen)
    for _ in range(ROUNDS[device]):
        accumulation(model)
    (expected,) = torch.autograd.grad(loss_of(model(x := batch(model))), model.first.weight)
    loss = loss_of(model(x))
    with torch.no_grad():
        model.inner.weight.mul_(2)
    if device == "cuda":
        assert_near(torch.autograd.grad(loss, model.first.weight)[0], expected, 1e-5)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_grad_scaler_skips_the_step_that_overflows(device):
    stock = copy.deepcopy(model := Small().to(device))
    patch, scales = wb.accelerate(model), []
    for each in (stock, model):
        torch.manual_seed(0)
        optimiser, scaler = (
            torch.optim.SGD(each.parameters(), 1e-3),
            torch.amp.GradScaler(device, 2.0**24, backoff_factor=2**-10),
        )
        for _ in range(ROUNDS["cuda"]):
            optimiser.zero_grad()
            with torch.autocast(device, torch.float16):
                scaler.scale(loss_of(each(batch(each)))).backward()
            scaler.step(optimiser)
            scaler.update()
        scales.append(scaler.get_scale())
    assert is_trained(patch)
    assert scales[0] == scales[1] < 2**24
    for found, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(found, expected, 1e-2)


def test_switching_modes_and_freezing_trace_nothing_again(device, monkeypatch):
    wb.accelerate(model := Small().to(device))
    built, build = [], TrainingEngine.__init__
    monkeypatch.setattr(TrainingEngine, "__init__", lambda *args: built.append(0) or build(*args))
    for _ in range(3):
        for mode in (True, False):
            real_and_generated(model.train(mode))
            only_the_input(model)
    assert len(built) == 4


def test_a_model_with_the_older_weight_norm_is_copied_and_pickled_with_its_current_weight(device):
    wb.accelerate(model := Small(nn.utils.weight_norm).to(device))
    accumulation(model)
    model.first.weight_g.data.mul_(2)
    expected = torch._weight_norm(model.first.weight_v, model.first.weight_g)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other.first.weight) is torch.Tensor
        assert torch.equal(other.first.weight, expected)
    nn.utils.remove_weight_norm(model.first)
    assert torch.equal(model.first.weight, expected)


class Reversal(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(lambda ctx, grad: -grad)


def straight_through(x):
    with torch.no_grad():
        x.round_()
    return x


class Inside(Small):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.inner(self.function(self.first(x) * 3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Reversal.apply, "a backward pass of its own"),
        (straight_through, "a backward pass of its own"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "layer by layer"),
        (lambda x: [x, x.register_hook(torch.neg)][0], "layer by layer"),
    ],
    ids=["a Function", "a write without gradients", "checkpointing", "a hook on a tensor"],
)
def test_what_changes_the_backward_pass_runs_as_it_is(device, function, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        train_both(Inside(function), device, real_and_generated)


def test_a_backward_hook_runs(device):
    (model := Small()).up.register_full_backward_hook(lambda layer, grads, _: (-grads[0],))
    with pytest.warns(RuntimeWarning, match="up has a hook"):
        train_both(model, device, real_and_generated)


def test_batch_norm_trains_as_it_is_and_is_traced_for_inference(device):
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 2, 3))
    with pytest.warns(RuntimeWarning, match="layer by layer"):
        patch = train_both(model, device, real_and_generated)
    assert model[1].num_batches_tracked == 2 * (ROUNDS[device] + 1)
    with torch.no_grad():
        model.eval()(batch(model))
    assert "fused 2 convolutions" in repr(patch)
    assert not patch.skipped


def test_a_cpu_runs_small_layers_as_they_are(monkeypatch):
    monkeypatch.setattr(training, "MIN_MULTIPLY_ADDS", {"cpu": 5000})
    patch = wb.accelerate(model := Small())
    for length, note in ((9, "layers this small"), (90, "in training: fused"), (9, "layers this small")):
        assert model(batch(model, 2, length))[0].requires_grad
        assert note in repr(patch)


def test_a_method_that_turns_gradients_off_is_left_to_the_inference_graphs(device):
    (model := nn.Sequential(Small()).to(device)).__class__ = type(
        "Decoder", (nn.Sequential,), {"forward": torch.no_grad()(nn.Sequential.forward)}
    )
    patch = wb.accelerate(model)
    assert not model(batch(model))[0].requires_grad
    assert "0: fused 4 convolutions" in repr(patch)


def test_a_2d_network_is_left_alone_without_gradients_and_an_image_model_altogether(device):
    patch = wb.accelerate(model := adversarial.Period(2, 1).to(device))
    with torch.no_grad():
        model(torch.randn(1, 1, 20, device=device))
    assert patch.graph is None
    assert not wb.accelerate(nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3))).changed


def test_only_what_the_backward_pass_reads_is_saved():
    model, sizes = nn.Sequential(nn.Conv1d(2, 3, 1), nn.LeakyReLU(), nn.Conv1d(3, 5, 1), nn.Conv1d(5, 7, 1)), []
    wb.accelerate(model)
    for frozen in (False, True):
        y = model.requires_grad_(not frozen)(torch.randn(1, 2, 99, requires_grad=True))
        saved = tensors_in(vars(y.grad_fn.saved_tensors[0])["saved"].values)
        sizes.append(sorted(each.shape[1] for each in saved if each.shape[-1] == 99))
    assert sizes == [[2, 3, 5], [3]]


def test_random_lengths_leave_small_layers_to_pytorch_until_one_recurs(monkeypatch):
    monkeypatch.setattr(training, "MIN_MULTIPLY_ADDS", {"cpu": 1e9})
    monkeypatch.setattr(training, "_has_cuda_graphs", lambda device: True)
    monkeypatch.setattr(training, "Arenas", lambda device: None)
    patch, ran = wb.accelerate(model := Small()), []
    for length in (9, 9, 5, 6, 7, *[8] * 6):
        model(batch(model, 2, length))
        ran.append(is_trained(patch))
    assert ran == [True] * 3 + [False] * 7 + [True]


def test_no_signal_outlives_its_step():
    def signals():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape[-1:] == (77,) for each in gc.get_objects())

    before, _ = signals(), wb.accelerate(model := Small())
    loss_of(model(batch(model, 2, 77))).backward()
    assert signals() == before
