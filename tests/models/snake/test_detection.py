"""Modules that look like a Snake activation. Only those that are one may change."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests import zoo
from tests.helpers import assert_near
from workbench import runtime
from workbench.models import snake


def formula(x, alpha, beta, epsilon=1e-9):
    return x + torch.sin(alpha[:, None] * x) ** 2 / (beta[:, None] + epsilon)


class Lookalike(nn.Module):
    """BigVGAN's attribute names around any function."""

    def __init__(self, function, channels=3):
        super().__init__()
        self.alpha, self.beta = (nn.Parameter(torch.rand(channels) + 0.5) for _ in range(2))
        self.function, self.alpha_logscale, self.no_div_by_zero = function, True, 1e-9

    def forward(self, x):
        return self.function(self, x)


def caching(m, x):
    if not hasattr(m, "cached"):
        m.cached = (m.alpha.clone(), m.beta.clone())
    return formula(x, *m.cached)


IMPOSTORS = {
    "another epsilon": (lambda m, x: formula(x, m.alpha, m.beta, 1.19e-7), "numbers differ"),
    "no epsilon": (lambda m, x: formula(x, m.alpha, m.beta, 0), "numbers differ"),
    "swapped": (lambda m, x: formula(x, m.beta, m.alpha), "numbers differ"),
    "beta unused": (lambda m, x: formula(x, m.alpha, m.alpha), "numbers differ"),
    "half in log scale": (lambda m, x: formula(x, m.alpha.exp(), m.beta), "numbers differ"),
    "clamped input": (lambda m, x: formula(x.clamp(-100, 100), m.alpha, m.beta), "numbers differ"),
    "clamped alpha": (lambda m, x: formula(x, m.alpha.exp().clamp(max=50), m.beta.exp()), "numbers differ"),
    "absolute beta": (lambda m, x: formula(x, m.alpha, m.beta.abs()), "numbers differ"),
    "dropout": (lambda m, x: F.dropout(formula(x, m.alpha, m.beta), 0.1, m.training), "numbers differ"),
    "last axis": (lambda m, x: formula(x.mT, m.alpha, m.beta).mT, "does not run on"),
    "streaming": (lambda m, x: (formula(x, m.alpha, m.beta), None), "does not return one tensor"),
    "in place": (lambda m, x: x.copy_(formula(x.clone(), m.alpha, m.beta)), "writes to its input"),
    "detached": (lambda m, x: formula(x, m.alpha.detach(), m.beta), "gradients differ"),
    "caching": (caching, "keeps state"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_is_skipped_with_a_reason(name):
    function, reason = IMPOSTORS[name]
    module = Lookalike(function).eval()
    attributes, random = set(vars(module)), torch.get_rng_state()
    patch = wb.accelerate(nn.Sequential(module))
    assert patch.changed == []
    assert reason in patch.skipped["0"]
    assert (type(module), set(vars(module))) == (Lookalike, attributes)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("channels", [1, 2, 16, 37])
def test_a_copy_never_seen_is_judged_by_its_numbers_not_its_flag(channels, kernel_calls):
    module, x = Lookalike(lambda m, x: formula(x, m.alpha, m.beta), channels), torch.randn(2, channels, 20)
    expected = module(x)
    assert wb.accelerate(module).changed == [""]
    assert_near(module(x), expected, 1e-6)
    assert len(kernel_calls) == 1


def test_two_modules_of_one_class_are_judged_apart():
    first, second = zoo.activation(), zoo.activation()
    second.act.alpha_logscale = False
    model, x = nn.Sequential(first, second), torch.randn(2, 3, 20)
    expected = model(x)
    assert wb.accelerate(model).changed == ["0", "1"]
    assert_near(model(x), expected, 1e-5)


def test_matchas_projection_is_skipped():
    module = Lookalike(lambda m, x: formula(m.proj(x).mT, m.alpha, m.beta).mT)
    module.proj = nn.Linear(3, 3)
    (name, reason), *others = wb.accelerate(module).skipped.items()
    assert (name, others) == ("", [])
    assert reason.startswith("it has children that a Snake activation lacks: proj, so it runs its own code; if it is")


def shifted():
    module = zoo.activation()
    module.downsample.lowpass.pad_left, module.downsample.lowpass.pad_right = 8, 3
    return module


def zero_padded():
    module = zoo.activation()
    module.downsample.lowpass.padding_mode = "constant"
    return module


def hooked():
    module = zoo.activation()
    module.upsample.register_forward_hook(lambda module, given, y: 2 * y)
    return module


def with_nvidias_kernel():
    module = zoo.activation()
    module.fused = True
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (shifted, "numbers differ"),
        (zero_padded, "numbers differ"),
        (hooked, "has a hook"),
        (with_nvidias_kernel, "a fused kernel of its own"),
        (lambda: zoo.activation(up_kernel_size=34), "an even length from 4 to 32"),
        (lambda: zoo.activation(up_ratio=3, down_ratio=3), "numbers differ"),
    ],
)
@torch.no_grad()
def test_another_wrapper_is_skipped_and_its_snake_still_fused(device, make, reason, kernel_calls):
    module, x = make().to(device), torch.randn(2, 3, 40, device=device)
    expected = module(x)
    patch = wb.accelerate(module)
    assert patch.changed == ["act"]
    assert reason in patch.skipped[""]
    assert_near(module(x), expected, 1e-6)
    assert len(kernel_calls) == 1


EDITS = {
    "a flag": lambda m: setattr(m.act, "alpha_logscale", False),
    "padding": lambda m: setattr(m.downsample.lowpass, "padding_mode", "reflect"),
    "a child": lambda m: setattr(m, "act", nn.Tanh()),
    "a hook": lambda m: m.register_forward_hook(lambda module, given, y: -y),
    "a hook on a child": lambda m: m.act.register_forward_pre_hook(lambda module, given: -given[0]),
    "forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "a shared alpha": lambda m: setattr(m.act, "alpha", nn.Parameter(m.act.alpha[:1].clone())),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.act, "alpha", nn.Softplus()),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_later_edit_is_honoured(device, edit):
    stock, fused, x = zoo.activation().to(device), zoo.activation().to(device), torch.randn(2, 3, 40, device=device)
    fused.load_state_dict(stock.state_dict())
    wb.accelerate(fused)
    before = fused(x)
    EDITS[edit](stock)
    EDITS[edit](fused)
    with pytest.warns(RuntimeWarning, match=r"since accelerate\(\)") as caught:
        results = [fused(x), fused(x)]
    assert len(caught) == 1
    assert not torch.allclose(before, stock(x))
    torch.testing.assert_close(results, [stock(x)] * 2)


@pytest.mark.filterwarnings("ignore:workbench.*its own forward")
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_global_hooks_see_every_child(kind):
    module, seen = zoo.activation(), []
    wb.accelerate(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(
        lambda module, *_: seen.append(type(module).__name__)
    ):
        module(torch.randn(1, 3, 9, requires_grad=True)).sum().backward()
    assert "UpSample1d" in seen


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 9), (3, 9), (2, 3, 0)])
def test_other_shapes_go_to_the_module(shape):
    module, x = Lookalike(lambda m, x: formula(x.flatten(2) if x.ndim > 3 else x, m.alpha, m.beta)), torch.randn(shape)
    expected = module(x)
    wb.accelerate(module)
    with pytest.warns(RuntimeWarning, match=r"not \[batch, channels, time\]"):
        assert torch.equal(module(x), expected)


@torch.no_grad()
def test_offloaded_weights_follow_the_input(device, kernel_calls):
    module = Lookalike(lambda m, x: formula(x, m.alpha.to(x), m.beta.to(x)))
    x = torch.randn(2, 3, 40).to(device, torch.float16)
    expected = module(x)
    wb.accelerate(module)
    for y in (module(x), module(x)):
        assert (y.dtype, module.alpha.device.type) == (torch.float16, "cpu")
        assert_near(y, expected, 2e-3)
    assert len(kernel_calls) == 2


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_it_can_be_called_in_any_context(context):
    module = zoo.activation()
    with context():
        assert wb.accelerate(module).changed == [""]


def switchable():
    class Switchable(Lookalike):
        bypass = False

        def forward(self, x):
            return x if self.bypass or self.options["bypass"] else formula(x, self.alpha, self.beta)

    module = Switchable(None)
    module.options = {"bypass": False}
    return module


@pytest.mark.parametrize(
    "edit",
    [
        lambda m, stock: setattr(m, "bypass", True),
        lambda m, stock: setattr(stock, "bypass", True),
        lambda m, stock: m.options.update(bypass=True),
        lambda m, stock: setattr(stock, "forward", lambda self, x: x),
        lambda m, stock: setattr(m, "__class__", type("Child", (type(m),), {"forward": lambda self, x: x})),
    ],
)
@pytest.mark.filterwarnings("ignore:workbench.*its own forward")
@torch.no_grad()
def test_a_later_edit_of_the_class_or_inside_an_attribute_is_honoured(edit):
    module, x = switchable(), torch.randn(2, 3, 9)
    stock = type(module)
    assert wb.accelerate(module).changed == [""]
    assert module(x) is not x
    edit(module, stock)
    assert module(x) is x


def test_odd_modules_are_skipped_not_raised_on():
    class Doubling(Lookalike):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = nn.ModuleList([Doubling(lambda m, x: formula(x, m.alpha, m.beta)), *(switchable() for _ in range(3))])
    model[1].options, model[2].history, model[3].alpha = SimpleNamespace(), [torch.ones(2)], nn.UninitializedParameter()
    patch = wb.accelerate(model)
    assert (patch.changed, list(patch.skipped)) == ([], ["0", "1", "2", "3"])


def test_undo_holds_while_a_parametrization_has_the_class(kernel_calls):
    module = switchable()
    with wb.accelerate(module):
        nn.utils.parametrize.register_parametrization(module, "alpha", nn.Softplus())
    nn.utils.parametrize.remove_parametrizations(module, "alpha")
    x = torch.randn(2, 3, 9)
    assert torch.equal(module(x), module.forward(x))
    assert not kernel_calls


def test_with_no_working_kernel_the_module_runs_itself(device):
    module, x = zoo.activation().to(device, torch.bfloat16), torch.randn(2, 3, 9).to(device, torch.bfloat16)
    wb.accelerate(module)
    runtime._failed[runtime.select_backend(None, x.device, x.dtype), x.device] = "no C compiler"
    with pytest.warns(RuntimeWarning) as caught:
        assert torch.equal(module(x), module.forward(x))
    assert "no C compiler" in str(caught[0].message)


def test_an_error_half_way_leaves_nothing_changed(monkeypatch):
    model, verify = nn.Sequential(zoo.activation(3), zoo.activation(4)), snake.verify_snake
    stock = type(model[0])

    def interrupted(module, structure):
        if module is model[1]:
            raise KeyboardInterrupt
        return verify(module, structure)

    monkeypatch.setattr(snake, "verify_snake", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wb.accelerate(model)
    assert type(model[0]) is stock


def test_bad_arguments_and_a_model_with_nothing_to_do():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        wb.accelerate("nvidia/bigvgan")
    with pytest.raises(ValueError, match=r"config\['run'\] must be one of"):
        wb.accelerate(zoo.activation(), config={"alias_free_snake": {"run": 3}})
    with pytest.warns(UserWarning, match="'run' is ignored; the kernels are"):
        wb.accelerate(zoo.activation(), config={"run": 8})
    assert "0 changed, 1 skipped\n  (the model): it holds no Snake module and no whole Whisper, and it has no" in repr(
        wb.accelerate(nn.Linear(2, 2))
    )
