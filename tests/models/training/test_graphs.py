"""The two passes against float64. With no GPU, test_triton_without_gpu.py also runs this in the interpreter."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.conftest import INTERPRETING
from tests.models.training import test_loops as loops
from tests.models.training.common import Small, Twice, check, is_trained, loss_of
from workbench.bench import adversarial, bigvgan
from workbench.kernels import training, transpose
from workbench.kernels.conv.tiling import has_tensor_cores
from workbench.kernels.training import tiling

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
NORMS = {
    "none": lambda layer: layer,
    "weight norm": parametrizations.weight_norm,
    "the older weight norm": nn.utils.weight_norm,
    "one norm for the weight": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "spectral norm": lambda layer: parametrizations.spectral_norm(layer, n_power_iterations=2),
    "the older spectral norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_on_layers_that_are_called_twice(device, norm):
    assert is_trained(check(Twice(Small(NORMS[norm])), device, (2, 2, 9)))


def test_layers_that_are_called_three_times(device):
    assert is_trained(check(Twice(Small(), 3), device, (1, 2, 5)))


@pytest.mark.parametrize("norm", ["spectral norm", "the older spectral norm"])
def test_spectral_norm_does_not_iterate_in_eval_mode(device, norm):
    (model := Small(NORMS[norm]))(torch.randn(1, 2, 5))
    assert "in training: fused" in repr(check(model.eval(), device, (1, 2, 5)))


@pytest.mark.parametrize(
    "build",
    [lambda: adversarial.Period(3, 1), lambda: adversarial.Resolution(16, 4, 12, 4), lambda: adversarial.Scale(1, 16)],
    ids=["period", "resolution", "scale"],
)
def test_each_kind_of_discriminator(device, build):
    model = build()
    del model.layers[2 : -2 if isinstance(model, adversarial.Scale) else 2]
    if isinstance(model, adversarial.Scale):
        model.layers = nn.ModuleList([*model.layers[:2], nn.Conv1d(16, 1, 3)])
    assert is_trained(check(model, device, (2, 1, 50)))


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.other, self.last = (nn.Conv1d(16, 16, 3, padding=1) for _ in range(3))
        self.middle, self.gain, self.lstm = middle, nn.Parameter(torch.randn(16, 1)), nn.LSTM(16, 16, batch_first=True)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def without_gradients(m, x):
    with torch.no_grad():
        hidden = F.relu(m.other(x))
    return F.relu(x) + hidden


MIDDLES = {
    "a mean of branches": lambda m, x: F.relu((m.other(F.relu(x)) + x + m.other(x)) / 3),
    "a stack": lambda m, x: torch.stack([m.other(x), x, x.tanh()]).mean(0),
    "a value added to itself": lambda m, x: x + x,
    "a gate": lambda m, x: (lambda a, b: (a.tanh() * b.sigmoid()).repeat(1, 2, 1))(*x.chunk(2, 1)),
    "a parameter": lambda m, x: x * m.gain + m.first.bias[:, None],
    "a weight of the input": lambda m, x: F.conv1d(x, x[:1, :, :1].expand(16, 16, 1)),
    "a computed weight": lambda m, x: F.conv1d(x, m.other.weight * m.gain, m.other.bias.exp(), padding="same"),
    "detach": lambda m, x: m.other(x.detach()) + (x.round() - x).detach() + x,
    "no_grad": without_gradients,
    "padding and a crop": lambda m, x: m.other(F.pad(x, (2, 0), "reflect"))[..., : x.shape[2]],
    "in place": lambda m, x: F.leaky_relu(m.other(x).add_(x), 0.2, inplace=True),
    "a view": lambda m, x: x.view(x.shape[0], -1).view_as(m.other(x)),
    "a transpose": lambda m, x: x.mT.contiguous().view(-1, 16).softmax(1).view(x.shape[0], -1, 16).mT,
    "an LSTM": lambda m, x: m.lstm(x.mT)[0].mT + x,
    "indices": lambda m, x: (lambda values, places: values * (places > 3))(*x.sort(2)),
    "a norm": lambda m, x: F.elu(F.group_norm(x, 4)),
    "keywords": lambda m, x: torch.reshape(input=torch.flatten(input=x), shape=(2, 16, 7)),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_whatever_lies_between_two_convolutions(device, name):
    assert is_trained(check(Around(MIDDLES[name]), device, (2, 16, 7)))


def test_an_operand_that_gets_no_gradient_has_the_call_computed_again(device):
    with pytest.warns(RuntimeWarning, match="computes its call again"):
        assert is_trained(check(Around(lambda m, x: torch.broadcast_tensors(x, m.gain)[0]), device, (2, 16, 7)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_a_causal_layer_is_padded_and_cropped_without_a_transpose(device, mode, monkeypatch):
    copies, run = [], transpose.KERNEL.run_in_graph
    monkeypatch.setattr(
        transpose.KERNEL, "run_in_graph", lambda _, *args: copies.append(args[0].shape) or run(_, *args)
    )
    model = Around(lambda m, x: F.pad(F.elu(m.other(F.pad(F.elu(x), (3, 1), mode))[..., 1:-1]), (x.shape[2], -1), mode))
    assert is_trained(check(model, device, (2, 16, 7), rounds=1))
    assert {shape[2] for shape in copies if shape[0] == 2} <= {7, 15}  # the model's input and its result


def test_snake_and_the_alias_free_snake(device):
    block = bigvgan.Block(4, 3)
    block.convs1, block.convs2 = block.convs1[:2], block.convs2[:2]
    model = nn.Sequential(bigvgan.SnakeBeta(2), nn.Conv1d(2, 4, 3), bigvgan.SnakeBeta(4), nn.Conv1d(4, 4, 1), block)
    assert is_trained(check(model, device, (2, 2, 47)))


class Levels(nn.Module):
    """Has signals and gradients far outside float16's range. Its biases keep a rounding from flipping a ReLU."""

    def __init__(self, level):
        super().__init__()
        self.first, self.other = (parametrizations.weight_norm(nn.Conv1d(8, 8, 3, padding=1)) for _ in range(2))
        self.block, self.level = bigvgan.Block(8, 3), level
        self.block.convs1, self.block.convs2 = self.block.convs1[:1], self.block.convs2[:1]
        self.first.bias.data = level * torch.tensor([4.0, -4.0] * 4)
        self.other.bias.data *= level

    def forward(self, x):
        hidden = F.leaky_relu(self.first(x * self.level), 0.1)
        return self.block((self.other(hidden) + hidden) / (8 * self.level))


@pytest.mark.parametrize("level", [1e-12, 1e12])
def test_tf32s_operands_are_scaled_float16(device, level, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(tiling, "needs_float32", lambda weight, multiply_adds: False)
    with mock.patch.object(training._SCALE, "run_in_graph", wraps=training._SCALE.run_in_graph) as scale:
        assert is_trained(check(Levels(level), device, (2, 8, 29), tolerance=0.02))  # the sums for α cancel
    assert scale.called == (INTERPRETING or has_tensor_cores(torch.device(device)))


def test_an_alias_free_snake_learns_after_a_frozen_layer(device):
    block = bigvgan.Block(2, 3)
    block.convs1, block.convs2 = block.convs1[:1], block.convs2[:1]
    model = nn.Sequential(nn.Conv1d(2, 2, 3).requires_grad_(False), block)
    assert is_trained(loops.train_both(model, device, lambda model: loss_of(model(loops.batch(model))).backward()))


@pytest.mark.parametrize(
    ("loop", "norm"),
    [(loops.real_and_generated, "spectral norm"), (loops.retained, "weight norm"), (loops.validation, "weight norm")],
)
def test_replays_in_arenas(device, simulated_graphs, loop, norm):
    assert not loops.train_both(Small(NORMS[norm]), device, loop).skipped
