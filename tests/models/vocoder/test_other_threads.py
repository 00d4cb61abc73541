"""Another thread's random numbers are neither repeated nor refused, whatever we do meanwhile."""

import builtins
import contextlib
import copy
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder.small import Layer, seeded, small
from workbench.graph.generators import PrivateDraws


@contextlib.contextmanager
def drawing(device):
    """The numbers have 53 bits, so that none comes twice by chance."""
    drawn, errors, done = [], [], threading.Event()

    def work():
        while not done.wait(0.0002):
            try:
                drawn.append(torch.rand((), dtype=torch.float64, device=device))
            except RuntimeError as error:
                errors.append(error)

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert errors == []
    assert len({each.item() for each in drawn}) == len(drawn) > 0


def _noisy(self, x):
    x = x + torch.randn_like(x)
    return 2 * x if x.shape[2] > 30 else x


@pytest.mark.filterwarnings("ignore:workbench. this model draws noise")
def test_tracing_retrying_measuring_and_profiling(device):
    (model, x), (plain, _) = small(device, _noisy), small(device, lambda self, x: x + torch.randn_like(x))
    with drawing(device):
        wb.accelerate(model)
        for step, frames in enumerate([20, 9, 20, 9, 20, 20, 9, 9, 9, 20]):  # they alternate between two branches
            model.up.weight.data.mul_(1 + (step % 3 == 0))
            model(x[..., :frames])
        wb.run_tiled(plain, x.repeat(1, 1, 9), max_frames=60)
        wb.bench.vocoder("tiny")
        if device == "cpu":
            wb.profile(plain, x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_capturing_cuda_graphs(replays, device):
    model, _ = small(device, lambda self, x: self.conv(x + torch.randn_like(x)))
    wb.accelerate(model)
    with drawing(device):
        for frames in range(10, 50):
            results = [model(torch.ones(1, 3, frames, device=device)) for _ in range(5)]
            assert not torch.equal(*results[-2:])
    assert len(replays) >= 80


DRAWS = {
    "randn": lambda x: torch.randn(x.shape, device=x.device),
    "rand_like": lambda x: torch.rand_like(x.mT),
    "randint": lambda x: torch.randint(3, 99, (7,), device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 2, 99),
    "randperm": lambda x: torch.randperm(9, device=x.device),
    "in place": lambda x: x.clone().exponential_(),
    "multinomial": lambda x: x.multinomial(2),
    "poisson": torch.poisson,
    "dropout": lambda x: F.dropout1d(x, 0.5),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", DRAWS)
def test_private_draws_are_those_of_the_seed_and_leave_the_global_generator(device, name, mode):
    x = torch.ones(16, 33, device=device)
    expected, next_draw = seeded(DRAWS[name], x)
    torch.manual_seed(1)
    with mode(), PrivateDraws(1):
        assert torch.equal(DRAWS[name](x), expected)
    assert torch.equal(DRAWS[name](x), expected)
    assert torch.equal(torch.rand(3, device=device), next_draw)


def test_a_call_that_gives_up_halfway_gets_the_stock_noise(device):
    def middle(self, x):
        x = x + torch.randn_like(x)
        return x * float(x.max()) + torch.randn_like(x) if x.shape[2] < 30 else x

    stock, x = small(device, middle)
    wb.accelerate(fast := copy.deepcopy(stock))
    fast(x)
    with pytest.warns(RuntimeWarning, match="reads a tensor's values"):
        found, our_draw = seeded(fast, x[..., :9])
    expected, next_draw = seeded(stock, x[..., :9])
    assert_near(found, expected, 1e-5)
    assert torch.equal(our_draw, next_draw)


def test_no_function_of_torch_or_python_is_ever_rebound(device, replays, runs):
    """A profiling function looks whenever one of the model's layers is called: in a trace, a capture or a stream."""
    namespaces = [builtins, warnings, torch, torch.cuda, F, torch.Tensor, torch.nn.Module]
    model, x = small(device, lambda self, x: self.layer(self.conv(x)), layer=Layer(lambda self, x: x.tanh()))
    wb.Stream(model)  # it imports the compiler, which rebinds a few functions for good
    known = [(vars(owner), name, value) for owner in namespaces for name, value in vars(owner).items()]
    looks = []

    def look(frame, event, argument):
        if event == "call" and frame.f_code is Layer.forward.__code__:
            looks.append([name for names, name, value in known if callable(value) and names[name] is not value])

    wb.accelerate(model)
    sys.setprofile(look)
    try:
        model(x), model(x), model(x)
        before_stream = len(looks)
        wb.Stream(model).push(x)
    finally:
        sys.setprofile(None)
    assert (len(runs) >= 3, len(looks) > before_stream > 0, [name for names in looks for name in names]) == (
        True,
        True,
        [],
    )
