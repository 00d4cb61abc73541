"""`layer_inputs` records what a layer really gets."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder.small import small


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.elu = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ELU(inplace=True)
        self.wide, self.narrow, self.unused = nn.Conv1d(4, 8, 1), nn.Conv1d(4, 1, 1), nn.Tanh()

    def decode(self, x, crop=2):
        x = self.elu(self.norm(self.first(x)))
        self.elu(x[..., crop:].clone())
        x = self.elu(input=x[..., crop:])
        self.elu(x.clone())
        return self.wide(x), self.narrow(x)


def test_it_keeps_each_shape_once_as_it_was_before_the_layer_ran():
    model, x = Codec(), torch.randn(1, 2, 12)
    found = wb.bench.layer_inputs(model.decode, nn.ELU, x, crop=3)
    assert model.norm.num_batches_tracked == 0
    assert list(found) == ["elu [1, 4, 10]", "elu [1, 4, 7]"]
    (module, whole), (_, cropped) = found.values()
    assert module is model.elu
    assert_near(whole, model.norm(model.first(x)), 1e-6)
    assert_near(cropped, functional.elu(whole)[..., 3:], 1e-6)
    assert (cropped.stride(), cropped.storage_offset()) == ((40, 10, 1), 3)


def test_weights_of_another_shape_count_and_a_name_picks_one_module():
    model, x = Codec(), torch.randn(1, 2, 12)
    labels = ["first [1, 2, 12]", "wide [1, 4, 8]", "narrow [1, 4, 8]"]
    assert list(wb.bench.layer_inputs(model.decode, nn.Conv1d, x)) == labels
    assert list(wb.bench.layer_inputs(model.decode, "narrow", x)) == labels[2:]
    assert list(wb.bench.layer_inputs(lambda x: model.decode(x), "model.wide", x)) == ["model.wide [1, 4, 8]"]
    with pytest.raises(ValueError, match="never calls Tanh"):
        wb.bench.layer_inputs(model.decode, nn.Tanh, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_patched_model_gives_stock_inputs_and_a_stock_reference(device):
    model, x = small(device)
    with torch.no_grad():
        expected = model.act(model.up(x))
    wb.accelerate(model)
    wb.replace(model, "post", wrong := lambda module, x: 2 * module(x))
    classes = list(map(type, model.modules()))
    with torch.inference_mode():
        found = wb.bench.layer_inputs(model, type(model.post), x.clone())
    assert list(map(type, model.modules())) == classes
    assert_near(found["post [2, 4, 45]"][1], expected, 1e-6)

    def right(module, x):
        return functional.conv1d(x, module.weight, module.bias, dilation=2)

    checks = [wb.bench.KernelBenchmark(fn, lambda module, x: module(x), found).check() for fn in (right, wrong)]
    assert [check.ok for check in checks] == [True, False]


class Gain(nn.Module):
    def forward(self, x, **options):
        return x * options.get("gain", 1)


def test_a_keyword_is_left_out_only_if_it_changes_nothing():
    assert list(wb.bench.layer_inputs(Gain(), Gain, torch.ones(2), use_cache=True)) == ["[2]"]
    with pytest.raises(ValueError, match=r"without its keywords \['gain'\]"):
        wb.bench.layer_inputs(Gain(), Gain, torch.ones(2), gain=2)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_module_may_be_beside_the_layer_but_not_be_it():
    model = nn.Sequential(torch.jit.trace(nn.Conv1d(2, 3, 1), x := torch.ones(1, 2, 5)), nn.ELU())
    assert list(wb.bench.layer_inputs(model, nn.ELU, x)) == ["1 [1, 3, 5]"]
    with pytest.raises(ValueError, match="0 is a TorchScript module"):
        wb.bench.layer_inputs(model, "0", x)


def test_another_forward_or_type_is_an_input_of_its_own():
    class Doubled(nn.ELU):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.ELU(), Doubled())
    found = wb.bench.layer_inputs(lambda x: (model(x), model[0](x.half())), nn.ELU, torch.ones(3))
    kinds = [(type(module), x.dtype) for module, x in found.values()]
    assert kinds == [(nn.ELU, torch.float32), (Doubled, torch.float32), (nn.ELU, torch.float16)]


def test_a_layers_hooks_are_no_part_of_its_reference():
    model = nn.Sequential(nn.ELU())
    model[0].register_forward_hook(lambda module, args, y: 2 * y)
    model[0].register_forward_pre_hook(lambda module, args: args[0] - 1)
    found = wb.bench.layer_inputs(model, "0", torch.zeros(3))
    assert found["0 [3]"][1].tolist() == [-1, -1, -1]
    assert wb.bench.KernelBenchmark(lambda module, x: functional.elu(x), lambda module, x: module(x), found).check().ok
    assert model(torch.full((1,), 2.0)).item() == 2
