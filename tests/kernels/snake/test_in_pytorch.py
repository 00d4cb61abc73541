"""The kernels under PyTorch's own machinery."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.helpers import assert_exact, assert_near, each_kernel, exact, inputs, needs_torchscript
from workbench.kernels.snake import op

pytestmark = pytest.mark.filterwarnings("ignore:workbench. using plain PyTorch under")


class Layer(torch.nn.Module):
    def __init__(self, kernel, alpha, beta):
        super().__init__()
        self.kernel, self.alpha, self.beta = kernel, torch.nn.Parameter(alpha), torch.nn.Parameter(beta)

    def forward(self, x):
        return self.kernel(x, self.alpha, self.beta, log_scale=True, config={"run": 8})


def gradients(function, *tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(function(*tensors).square().sum(), tensors)


def assert_same_gradients(function, tensors, oracle=None):
    """Against float64, which always takes the reference."""
    expected = gradients(oracle or function, *(tensor.double() for tensor in tensors))
    for name, found, wanted in zip(("x", "alpha", "beta"), gradients(function, *tensors), expected, strict=False):
        assert_near(found, wanted, 1e-4, name)


@each_kernel
def test_compile_with_a_full_graph_and_new_lengths(device, kernel):
    torch.compiler.reset()
    call = functools.partial(kernel, log_scale=True, config={"run": 8})
    compiled = torch.compile(lambda *tensors: call(*tensors), fullgraph=True, dynamic=True)
    for length in (40, 51):
        given = inputs((2, 3, length), device)
        assert_exact(compiled(*given), exact(kernel, *given, log_scale=True))
    assert_same_gradients(compiled, given, call)


@each_kernel
def test_a_compiled_graph_runs_our_operator(device, kernel):
    torch.compiler.reset()
    graphs = []
    x, *parameters = inputs((2, 3, 40), device)
    torch.compile(Layer(kernel, *parameters), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "workbench.snake" in graphs[0].code


@each_kernel
@pytest.mark.backends("triton")
def test_compile_into_a_cuda_graph_from_the_first_call(where, kernel):
    torch.compiler.reset()
    op.default_filter.cache_clear()
    compiled = torch.compile(lambda *given: kernel(*given, log_scale=True) * 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        given = inputs((2, 3, 400), "cuda")
        assert_exact(compiled(*given), exact(kernel, *given, log_scale=True))


def test_compile_in_place(device):
    x, alpha, beta = inputs((2, 3, 40), device)
    expected = exact(wb.snake, x, alpha, beta, log_scale=True)
    torch.compile(lambda: wb.snake(x, alpha, beta, log_scale=True, inplace=True), fullgraph=True, backend="aot_eager")()
    assert_exact(x, expected)


@each_kernel
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_nothing_of_ours(device, kernel, strict):
    x, *parameters = inputs((2, 3, 40), device)
    shapes = [{2: torch.export.Dim.AUTO}]
    program = torch.export.export(Layer(kernel, *parameters), (x,), dynamic_shapes=shapes, strict=strict)
    assert not [node for node in program.graph.nodes if "workbench" in str(node.target)]
    x = torch.randn(2, 3, 57, device=device)
    assert_exact(program.module()(x), exact(kernel, x, *parameters, log_scale=True))


@needs_torchscript
@each_kernel
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* deprecated")
def test_a_trace_follows_new_inputs(device, kernel):
    x, *parameters = inputs((2, 3, 40), device)
    with torch.no_grad():
        traced = torch.jit.trace(Layer(kernel, *parameters), x)
    x = torch.randn(2, 3, 57, device=device)
    assert_exact(traced(x), exact(kernel, x, *parameters, log_scale=True))


@pytest.mark.parametrize("alias_free", [False, True])
def test_opcheck(device, alias_free):
    x, alpha, beta = (tensor.requires_grad_() for tensor in inputs((2, 3, 3), device))
    arguments = (
        x.transpose(1, 2),
        alpha,
        beta,
        None,
        None,
        alias_free,
        True,
        x.dtype,
        None,
        [0] * len(op.CONFIG_SPACE),
    )
    assert set(torch.library.opcheck(op.operator, arguments).values()) == {"SUCCESS"}


@each_kernel
def test_second_derivatives(device, kernel):
    def slope(x, alpha, beta):
        return torch.autograd.grad(kernel(x, alpha, beta, log_scale=True).square().sum(), x, create_graph=True)[0]

    assert_same_gradients(slope, inputs((2, 3, 20), device))


@each_kernel
def test_an_input_computed_from_alpha_is_not_counted_twice(device, kernel):
    assert_same_gradients(lambda x, a: kernel(x * a[:, None], a, log_scale=True), inputs((2, 3, 20), device)[:2])


@each_kernel
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, kernel, reentrant):
    given, call = inputs((2, 3, 20), device), functools.partial(kernel, log_scale=True)
    checkpoint(call, *(tensor.requires_grad_() for tensor in given), use_reentrant=reentrant).square().sum().backward()
    for found, expected in zip(given, gradients(call, *(tensor.double() for tensor in given)), strict=True):
        assert_near(found.grad, expected, 1e-4)


def test_in_place_gradients(device):
    given, call = inputs((2, 3, 20), device), functools.partial(wb.snake, log_scale=True)
    assert_same_gradients(lambda x, *rest: call(x.clone(), *rest, inplace=True), given, call)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        call(given[0].requires_grad_(), given[1], inplace=True)


@each_kernel
def test_vmap_and_forward_mode(device, kernel):
    x, alpha, beta = inputs((4, 3, 20), device)
    call = functools.partial(kernel, alpha=alpha, beta=beta, log_scale=True)
    assert_exact(torch.vmap(call)(x[:, None])[:, 0], exact(kernel, x, alpha, beta, log_scale=True))
    above, below = (exact(kernel, x.double() + step, alpha, beta, log_scale=True) for step in (1e-6, -1e-6))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert_near(forward_ad.unpack_dual(call(dual)).tangent, (above - below) / 2e-6, 1e-4)
        with pytest.raises(RuntimeError, match=r"cannot run under .*forward-mode"):
            call(dual, backend="numba")


@each_kernel
def test_inference_mode_leaves_training_working(device, kernel):
    op.default_filter.cache_clear()
    given = inputs((2, 3, 20), device)
    with torch.inference_mode():
        assert_exact(kernel(given[0].clone(), *given[1:], log_scale=True), exact(kernel, *given, log_scale=True))
    assert_same_gradients(functools.partial(kernel, log_scale=True), given)
