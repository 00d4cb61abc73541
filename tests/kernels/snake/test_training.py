"""Training on the fused backward pass."""

import functools

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.helpers import assert_near, each_kernel, inputs
from tests.speech import SAMPLES
from workbench import runtime
from workbench.bench.bigvgan import Activation
from workbench.bench.suites.training import saved_bytes
from workbench.kernels.snake import backward, op

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
on_a_kernel = pytest.mark.backends("numba", "triton")


@pytest.fixture
def backward_calls(monkeypatch):
    calls, gradients = [], backward.gradients
    monkeypatch.setattr(backward, "gradients", lambda *given: calls.append(given[-1]) or gradients(*given))
    return calls


@on_a_kernel
@each_kernel
def test_only_the_input_and_the_parameters_are_saved(where, kernel):
    x, *parameters = (tensor.requires_grad_() for tensor in inputs((2, 3, 500), where.device))
    assert saved_bytes(lambda: kernel(x, *parameters, log_scale=True), parameters) == x.nbytes
    stock = Activation(3).to(x.device)
    assert saved_bytes(lambda: stock(x), []) > 12 * x.nbytes


@on_a_kernel
@each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_sums_are_float32_and_the_same_on_every_run(where, kernel, dtype):
    leaves = [tensor.requires_grad_() for tensor in inputs((2, 3, 200_003), where.device, dtype)]
    weights, threads, found = torch.rand_like(leaves[0]), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            found.append(torch.autograd.grad(kernel(*leaves, log_scale=True), leaves, weights))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[1:], found[:-1], atol=0, rtol=0)
    exact = torch.autograd.grad(kernel(leaves[0].double(), *leaves[1:], log_scale=True), leaves[1:], weights.double())
    for name, ours, wanted in zip("αβ", found[0][1:], exact, strict=True):
        assert_near(ours, wanted, 1e-5, name)


@on_a_kernel
def test_each_gradient_can_be_written_to(where):
    x, *parameters = (tensor.requires_grad_() for tensor in inputs((1, 2, 9), where.device))
    of_alpha, of_beta = torch.autograd.grad(wb.snake(x, *parameters, log_scale=True).sum(), parameters)
    of_alpha += parameters[0]
    assert of_alpha.untyped_storage().data_ptr() != of_beta.untyped_storage().data_ptr()


@on_a_kernel
@pytest.mark.parametrize("alias_free", [False, True])
def test_opcheck_of_the_backward_operator(where, alias_free):
    x, alpha, beta = inputs((2, 3, 3), where.device)
    arguments = (
        torch.randn_like(x).mT,
        x.mT,
        alpha,
        beta,
        None,
        None,
        alias_free,
        True,
        None,
        [0] * len(op.CONFIG_SPACE),
    )
    assert set(torch.library.opcheck(op.backward_operator, arguments).values()) == {"SUCCESS"}


@on_a_kernel
@each_kernel
def test_a_compiled_backward_pass_is_fused_and_takes_the_config(where, kernel, backward_calls):
    torch.compiler.reset()
    leaves = [tensor.requires_grad_() for tensor in inputs((2, 3, 40), where.device)]
    call = functools.partial(kernel, log_scale=True, config={"tile": 64})
    torch.compile(lambda *given: call(*given), fullgraph=True, backend="aot_eager")(*leaves).sum().backward()
    assert backward_calls == [{"tile": 64}]


@on_a_kernel
@each_kernel
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorised_jacobian(where, kernel):
    x, alpha, beta = inputs((1, 2, 7), where.device)
    call = functools.partial(kernel, alpha=alpha, beta=beta, log_scale=True)
    jacobian = torch.autograd.functional.jacobian
    assert_near(jacobian(call, x, vectorize=True), jacobian(call, x.double()), 1e-5)


@on_a_kernel
@each_kernel
def test_a_backward_kernel_that_cannot_be_built_falls_back(where, kernel, monkeypatch):
    def fail(*arguments):
        raise runtime.BackendError("no compiler")

    x, alpha, beta = inputs((1, 2, 30), where.device)
    y = kernel(x, alpha.requires_grad_(), beta, log_scale=True).sum()
    (expected,) = torch.autograd.grad(y, alpha, retain_graph=True)
    monkeypatch.setattr(backward.KERNEL, "module", fail)
    with pytest.warns(RuntimeWarning, match="no compiler"):
        y.backward()
    assert_near(alpha.grad, expected, 1e-5)
    assert any("no compiler" in message for message in runtime._warned)


@on_a_kernel
@pytest.mark.parametrize("name", ["BigVGAN", "DAC"])
def test_gradients_under_autocast_are_at_least_as_exact_as_eager(where, name, backward_calls):
    model, x = zoo.build(name, where.device)

    def gradients(x):
        with torch.autocast(where.device, torch.bfloat16, enabled=x.dtype != torch.float64):
            loss = model.to(x.dtype)(x).float().square().mean()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    exact, eager = gradients(x.double()), gradients(x)
    patch = wb.accelerate(model, graphs=False)
    assert (gradients(x) - exact).norm() <= 1.5 * (eager - exact).norm()
    assert len(backward_calls) == len(patch.changed)


@on_a_kernel
def test_bigvgans_loss_on_the_real_clip_follows_the_stock_models(where, backward_calls):
    wave = torch.from_numpy(SAMPLES[8000:12096]).to(where.device).view(2, 1, -1)
    window = torch.hann_window(32, device=wave.device)
    features = (torch.stft(wave[:, 0], 32, 8, window=window, return_complex=True)[:, :10, :-1].abs() + 1e-3).log() / 4

    def losses(accelerated):
        torch.manual_seed(0)
        model = zoo.build("BigVGAN", where.device)[0].train()
        if accelerated:
            wb.accelerate(model, graphs=False)
        optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
        for _ in range(25):
            optimiser.zero_grad()
            (loss := (model(features) - wave).square().mean()).backward()
            optimiser.step()
            yield loss.item()

    stock, ours = list(losses(False)), list(losses(True))
    assert stock[-1] < stock[0] / 2
    assert ours == pytest.approx(stock, rel=1e-3)
    assert len(backward_calls) == 25 * 13
