import contextlib
import copy

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.helpers import assert_near, need

each_model = pytest.mark.parametrize("name", zoo.BUILDERS)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the older weight_norm, and torch.jit.script


def run(model, x):
    torch.manual_seed(1)  # SNAC adds noise
    return model(x)


def snakes(model):
    return [module for module in model.modules() if "Snake" in type(module).__name__]


@each_model
@pytest.mark.parametrize("graphs", [False, True])
@torch.no_grad()
def test_every_activation_is_fused_and_the_sound_is_the_same(name, device, graphs, kernel_calls):
    model, x = zoo.build(name, device)
    expected, state = run(model, x), {key: value.clone() for key, value in model.state_dict().items()}
    before = [(module, type(module), set(vars(module))) for module in model.modules()]
    described = repr(model)

    patch = wb.accelerate(model, graphs=graphs)
    assert len([name for name in patch.changed if name not in ("", "model")]) == len(snakes(model))
    assert ("" in patch.changed, patch.skipped) == (graphs, {})
    assert_near(run(model, x), expected, 1e-5)
    assert len(kernel_calls) == (0 if graphs else len(patch.changed))
    assert repr(model) == described
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)

    patch.undo()
    assert [(module, type(module), set(vars(module))) for module in model.modules()] == before
    assert_near(run(model, x), expected, 1e-6)
    assert len(kernel_calls) == (0 if graphs else len(patch.changed))

    snakes(model)[0].alpha.add_(0.1)
    assert (run(model, x) - expected).norm() > 1e-4 * expected.norm(), "this test cannot see a wrong activation"


@each_model
def test_every_gradient_is_the_same(name, device):
    model, x = zoo.build(name, device)

    def gradients():
        model.zero_grad()
        run(model, x).square().sum().backward()
        return {key: parameter.grad for key, parameter in model.named_parameters()}

    expected = gradients()
    wb.accelerate(model)
    for key, found in gradients().items():
        assert_near(found, expected[key], 2e-4, key)


@each_model
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:workbench.*mix of types")
@torch.no_grad()
def test_mixed_types_give_the_type_or_the_error_of_the_stock_module(name, device, autocast, weights, given):
    model, _ = zoo.build(name, device)
    with wb.accelerate(model) as patch:
        module = model.get_submodule(patch.changed[0]).to(weights)
    x = torch.randn(2, snakes(module)[0].alpha.numel(), 50).to(device, given)

    def call():
        with torch.autocast(device, torch.bfloat16) if autocast else contextlib.nullcontext():
            try:
                return module(x)
            except RuntimeError as error:
                return str(error)

    expected = call()
    assert wb.accelerate(module).changed == [""]
    results = [call(), call()]
    if isinstance(expected, str):
        assert results == [expected] * 2
        return
    exact = module.double().forward(x.double())
    for found in results:
        assert found.dtype == expected.dtype
        assert_near(found, exact, max(torch.finfo(found.dtype).eps / 2, 1e-6))


@torch.no_grad()
def test_dac_in_float16_with_a_dead_channel_is_finite(device):
    module = need("transformers.models.dac.modeling_dac").Snake1d(2).to(device, torch.float16)
    module.alpha[0, :, 0] = torch.tensor([0, 1e-5])
    x = torch.randn(1, 2, 50).to(module.alpha)
    assert not module(x).isfinite().all()
    wb.accelerate(module)
    assert_near(module(x), x, 1e-3)


def test_a_model_that_cannot_be_deep_copied(kernel_calls):
    model, x = zoo.build("BigVGAN")
    expected = model(x)  # the older weight_norm now holds a weight with a history
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(model)
    wb.accelerate(model)
    model.remove_weight_norm()
    assert_near(model(x), expected, 1e-5)
    assert len(kernel_calls) == 13


def test_ltx2s_options():
    # diffusers does not export these layers, and its versions keep them in different modules.
    module = need(need("diffusers.pipelines.ltx2.vocoder").LTX2Vocoder.forward.__module__)
    leaky, no_beta = module.AntiAliasAct1d("leaky_relu"), zoo.randomised(module.SnakeBeta(4, use_beta=False))
    x = torch.randn(2, 4, 4)
    expected = no_beta(x), no_beta(x, channel_dim=2)
    patch = wb.accelerate(torch.nn.ModuleDict({"leaky": leaky, "no_beta": no_beta}))
    assert (patch.changed, list(patch.skipped)) == (["no_beta"], ["leaky"])
    assert patch.skipped["leaky"].startswith("its activation, LeakyReLU, is not a Snake, so it runs its own code; ")
    with pytest.warns(RuntimeWarning, match="something other than one tensor"):
        torch.testing.assert_close((no_beta(x), no_beta(x, channel_dim=2)), expected)
