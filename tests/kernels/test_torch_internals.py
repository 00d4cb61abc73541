"""A torch that has lost one of the private parts that we call: the result is right, with one warning."""

import ast
import copy
import re
import threading
import warnings
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.helpers import assert_near
from tests.models.training.common import Small, is_trained
from workbench.kernels._common import torch_internals

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the older weight_norm


class Without:
    """A module less one name. Deleting the name itself would break torch too, which a real release would not."""

    def __init__(self, real, path):
        self._real, self._path = real, path

    def __getattr__(self, name):
        first, _, rest = self._path.partition(".")
        if name == first and not rest:
            raise AttributeError(f"no attribute {name!r}")
        return Without(getattr(self._real, name), rest) if name == first else getattr(self._real, name)


def remove(monkeypatch, path):
    module, _, rest = path.partition(".")
    monkeypatch.setattr(torch_internals, module, Without(getattr(torch_internals, module), rest))


def ours(caught):
    return [str(each.message) for each in caught if str(each.message).startswith("workbench")]


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._are_functorch_transforms_active",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._functorch.is_legacy_batchedtensor",
        "torch._C._dynamo.guards",
        "forward_ad._current_level",
        "nn_module._global_forward_hooks",
        "parametrize._cache_enabled",
    ],
)
def test_a_vocoder_runs_and_trains(device, monkeypatch, path):
    stock, x = zoo.build("BigVGAN", device)
    fast, activation = zoo.build("BigVGAN", device)[0], zoo.activation().to(device)
    fast.load_state_dict(stock.state_dict())
    wb.accelerate(fast), wb.accelerate(activation)
    remove(monkeypatch, path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            with torch.no_grad():
                assert_near(fast(x), stock(x), 1e-4)
                assert_near(activation(x[:, :3]), activation.forward(x[:, :3]), 1e-5)
            leaf = x.clone().requires_grad_()
            assert_near(*(torch.autograd.grad(model(leaf).square().sum(), leaf)[0] for model in (fast, stock)), 1e-3)
    fast_paths = 2 if "hooks" in path else 1  # both the whole vocoder and its activations must know of hooks
    assert len(ours(caught)) == fast_paths, ours(caught)


def test_training_runs_layer_by_layer_if_hooks_on_results_cannot_be_seen(monkeypatch):
    patch = wb.accelerate(model := Small())
    remove(monkeypatch, "torch._C._FunctionBase._register_hook_dict")
    with pytest.warns(RuntimeWarning, match="private API"):
        assert model(torch.randn(1, 2, 5))[0].requires_grad
    assert not is_trained(patch)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_epilogue(monkeypatch, gelu):
    bias, left, right = torch.randn(5), torch.randn(3, 4), torch.randn(4, 5)
    expected = torch_internals.addmm_activation(bias, left, right, gelu=gelu)
    remove(monkeypatch, "torch._addmm_activation")
    with pytest.warns(RuntimeWarning, match="in a second kernel"):
        assert_near(torch_internals.addmm_activation(bias, left, right, gelu=gelu), expected, 1e-3)


def test_onednns_packed_weights(monkeypatch):
    image, weight = torch.randn(1, 3, 1, 9), torch.randn(4, 3, 1, 2)
    remove(monkeypatch, "torch.ops.mkldnn._reorder_convolution_weight")
    with pytest.warns(RuntimeWarning, match="for every tile"):
        packed = torch_internals.onednn_pack(weight, 2, 1, image.shape)
    assert_near(torch_internals.onednn_conv(image, packed, 2, 1), torch.conv2d(image, weight, None, (1, 2)), 1e-6)


def test_casting_weights(monkeypatch):
    targets = [torch.zeros(2, dtype=torch.float16), torch.zeros(3, dtype=torch.float16)]
    remove(monkeypatch, "torch._foreach_copy_")
    with pytest.warns(RuntimeWarning, match="one by one"):
        torch_internals.foreach_copy(targets, [torch.ones(2), torch.ones(3)])
    assert torch.cat(targets).tolist() == [1] * 5


def test_dispatch_blas_leaves_the_module_as_it_is(monkeypatch):
    from torch._dynamo import exc

    module, x = torch.nn.Linear(4, 5), torch.randn(1, 4)
    monkeypatch.delattr(exc, "FailOnRecompileLimitHit")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert torch.equal(wb.dispatch_blas(copy.deepcopy(module), x)(x), module(x))
    assert ["leaves the module as it is" in message for message in ours(caught)] == [True]


def test_a_workaround_is_skipped_and_the_rest_apply(monkeypatch):
    monkeypatch.delattr(torch._C, "_jit_can_fuse_on_gpu", raising=False)
    before = wb.compat.settings()
    with warnings.catch_warnings(record=True, action="always") as caught, wb.compat.apply("zluda") as patch:
        assert ("private API" in patch.skipped["script_fusion_off"], torch.backends.cudnn.enabled) == (True, False)
    assert (len(ours(caught)), wb.compat.settings()) == (1, before)


def test_only_the_internals_modules_name_a_private_api():
    modules = r"(torch|nn|triton|tl)(\.\w+)*\._[A-Za-z]|triton\.(runtime|backends|compiler)"
    of_a_module = {name for name in dir(torch.nn.Module()) + dir(torch.Tensor) if re.match("_[a-z]", name)}
    of_a_module -= {"_values"}  # the panels have a method of that name
    users = set()
    for path in Path(wb.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            dotted = isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
            if dotted and (re.search(rf"\b({modules})", ast.unparse(node)) or getattr(node, "attr", "") in of_a_module):
                users.add(path.name)
    assert users == {"torch_internals.py", "triton_internals.py", "triton_interpreter.py", "triton_sanitizer.py"}


def test_a_transparent_mode_runs_in_a_thread_that_inherits_it_as_autograds_do():
    mode, results = torch_internals._forwarding_mode()(lambda operator, args, kwargs: operator(*args, **kwargs)), []

    def negate():
        with mode:
            results.append(torch.ones(()).neg().item())

    (thread := threading.Thread(target=negate)).start()
    thread.join()
    assert results == [-1]


def test_copies_and_tables_without_the_foreach_operators(device, monkeypatch):
    values = [0, 3, (1 << 62) + 1]  # float64 would round the last
    assert torch_internals.tensor_from_arguments(values, torch.device(device)).tolist() == values
    for name in ("_foreach_add_", "_foreach_mul"):
        remove(monkeypatch, f"torch.{name}")
    with pytest.warns(RuntimeWarning, match="one value at a time"):
        table = torch_internals.tensor_from_arguments(values, torch.device(device))
    with pytest.warns(RuntimeWarning, match="one by one"):
        (copied,) = torch_internals.copies_of([table])
    table.zero_()
    assert copied.tolist() == values
