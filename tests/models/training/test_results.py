"""A network's results behave as the stock model's do, though one autograd Function returns them all."""

import io

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.training.common import Small, check, is_trained, loss_of
from tests.models.training.test_loops import batch, train_both


def a_hook_on_a_feature_map(model):
    wave, hidden = model(batch(model))
    hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    loss_of([wave, hidden]).backward()


def a_hook_on_a_feature_map_that_the_loss_does_not_read(model):
    wave, hidden = model(batch(model))
    hidden.register_hook(torch.neg)
    loss_of(wave).backward()


def a_retained_gradient(model):
    wave, hidden = model(batch(model))
    hidden.retain_grad()
    for results in (wave, [wave, hidden]):
        loss_of(results).backward(retain_graph=True)
    (loss_of(hidden) * (hidden.grad * hidden.detach()).sum()).backward()


def a_loss_balancer(model):
    wave, hidden = model(batch(model))
    (slope,) = torch.autograd.grad(loss_of([wave, hidden]), wave, retain_graph=True)
    wave.backward(slope / slope.norm())


def a_saved_result(model):
    torch.save(results := model(batch(model)), io.BytesIO())
    loss_of(results).backward()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loop",
    [
        *(a_hook_on_a_feature_map, a_hook_on_a_feature_map_that_the_loss_does_not_read),
        *(a_retained_gradient, a_loss_balancer, a_saved_result),
    ],
)
def test_a_loop_that_reads_a_results_gradient(device, loop):
    assert is_trained(train_both(Small(), device, loop))


@pytest.mark.parametrize("with_a_weight", [False, True])
@pytest.mark.parametrize("form", [lambda x: x, torch.autograd.graph.get_gradient_edge], ids=["tensor", "edge"])
def test_autograd_grad_refuses_a_feature_map_and_loses_nothing(device, form, with_a_weight):
    def loop(model):
        wave, hidden = model(batch(model))
        loss = loss_of([wave, hidden])
        if wave.dtype == torch.float32:
            with pytest.raises(RuntimeError, match="cannot give the gradient of an accelerated module's feature map"):
                torch.autograd.grad(loss, [form(hidden), *[model.first.bias] * with_a_weight], retain_graph=True)
        loss.backward()

    train_both(Small(), device, loop)


class Returns(Small):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, x):
        return self.results(x, *super().forward(x))


def test_a_score_is_a_view_of_the_last_feature_map_and_an_input_comes_back_as_itself(device):
    patch = check(model := Returns(lambda x, wave, hidden: (wave.flatten(1), wave, wave, x)), device, (2, 2, 9))
    score, first, second, returned = model(x := batch(model).requires_grad_())
    assert is_trained(patch)
    assert (first is second, returned is x, score.data_ptr()) == (True, True, first.data_ptr())
    assert torch.autograd.grad(score.sum(), first)[0].eq(1).all()


def test_a_cloned_result_may_be_written_to(device):
    model = Returns(lambda x, wave, hidden: (wave, hidden.clone()))
    assert is_trained(train_both(model, device, lambda m: loss_of([(y := m(batch(m)))[0], y[1].neg_()]).backward()))


def test_the_gradient_of_an_input_is_not_the_tensor_that_was_given(device):
    wb.accelerate(model := Returns(lambda x, wave, hidden: (wave, x + 1)).to(device))
    shifted = model(x := batch(model).requires_grad_())[1]
    torch.autograd.grad(shifted, x, given := torch.ones_like(shifted))[0].zero_()
    assert given.all()


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 2, 3)) for _ in "ed")

    def forward(self, x):
        return self.decoder(latents := self.encoder(x)), latents


def test_a_codecs_latents_have_their_whole_gradient(device):
    def loop(model):
        audio, latents = model(batch(model))
        (slope,) = torch.autograd.grad(loss_of([audio, latents]), latents, retain_graph=True)
        latents.backward(slope)

    patch = train_both(Codec(), device, loop)
    assert "encoder and 1 more: in training: fused" in repr(patch)
