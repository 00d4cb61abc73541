"""What the patch and the profile say is fused is what runs fused, and each reason is the true one."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.helpers import assert_near, need
from tests.models.vocoder.small import Layer, small
from workbench import runtime
from workbench.graph.guards.modules import StrictGuards
from workbench.kernels.conv import tiling


class Gate(nn.Module):
    """As in a language model that mixes its tokens with a short convolution."""

    def __init__(self):
        super().__init__()
        self.depthwise, self.up, self.down = (
            nn.Conv1d(64, 64, 7, 1, 3, groups=64),
            nn.Linear(64, 192),
            nn.Linear(64, 64),
        )

    def forward(self, x):
        return x + self.down(self.up(self.depthwise(x).mT)[..., :64].relu()).mT


def notes_of(model, *inputs):
    return {row.name: (row.taken, row.note) for row in wb.profile(model, *inputs).layers}


def test_a_network_that_is_mostly_linear_layers():
    model, reason = nn.Sequential(Gate(), Gate()), "only 3.0% of its weights in 1-D convolutions"
    assert reason in wb.accelerate(model).skipped[""]
    taken, note = notes_of(model, torch.randn(1, 64, 9))["0.depthwise"]
    assert (taken, reason in note) == (False, True)


def test_the_patch_follows_the_last_call(device, runs):
    model, x = small(device)
    patch = wb.accelerate(model)
    for _ in range(2):
        model.eval()(x)
        assert "(the model): fused 2 convolutions" in repr(patch)
        with torch.enable_grad():
            model(x)
        assert "(the model): in training: fused 2 convolutions" in repr(patch)
    with pytest.warns(RuntimeWarning, match="runs its own forward"):
        model.double()(x.double())
    assert ("float64" in repr(patch), "fused 2" in repr(patch), len(runs)) == (True, False, 2)


@pytest.mark.parametrize(
    ("layers", "dtype", "reason"),
    [({"groups": 2}, torch.float32, "dense or depthwise"), ({}, torch.float64, "float64")],
)
def test_convolutions_that_no_kernel_takes(layers, dtype, reason, runs):
    model = nn.Sequential(nn.Conv1d(4, 4, 3, **layers), nn.Conv1d(4, 4, 3, **layers)).to(dtype)
    taken, note = notes_of(model, x := torch.randn(1, 4, 9, dtype=dtype))["0"]
    patch = wb.accelerate(model)
    model(x)
    assert (taken, reason in note, reason in repr(patch), runs) == (False, True, True, [])


def test_a_profile_takes_only_the_blocks_of_a_model_that_cannot_be_traced():
    block = nn.Sequential(nn.Conv1d(4, 4, 3), nn.ELU(), nn.Conv1d(4, 4, 1))
    model = nn.Sequential(block, nn.ELU(), Layer(lambda self, x: print(end="") or x))
    notes = notes_of(model, torch.randn(1, 4, 9))
    assert [notes[name][0] for name in ("0.0", "0.1", "1")] == [True, True, False]
    assert "2 uses print" in notes["1"][1]


def test_a_kernel_that_fails_is_in_the_patch(monkeypatch):
    def fail(*arguments):
        raise runtime.KernelError("conv_kernel needs too much shared memory")

    model, x = small("cpu")
    monkeypatch.setattr("workbench.kernels.conv.cpu.convolve", fail)
    # This is the layout that Triton's fallback reads.
    monkeypatch.setattr("workbench.kernels.conv.cpu.pack", lambda weight, geometry, rows: tiling.pack(weight, geometry))
    expected, patch = model(x), wb.accelerate(model)
    with pytest.warns(RuntimeWarning, match="Only this kernel falls back"):
        assert_near(model(x), expected, 1e-5)
    assert "but PyTorch stands in for a kernel, as conv_kernel needs too much" in repr(patch)


def test_a_compiled_model():
    patch = wb.accelerate(torch.compile(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3)), backend="eager"))
    assert patch.skipped == {"_orig_mod": "a module around it is compiled; accelerate the uncompiled model instead"}
    assert "will be traced" not in repr(patch)


def test_caches_that_fill_one_after_another_are_no_state(runs):
    def middle(self, x, name):
        return x * vars(self).setdefault(name, 2.0)

    model, x = small("cpu", middle)
    patch = wb.accelerate(model)
    for name in "abca":
        model(x, name)
    assert (len(runs), patch.skipped) == (1, {})


def test_a_large_call_that_transposes_around_every_convolution_is_left_to_pytorch(device, runs):
    """So it is in wav2vec2 and Demucs, for their group norms."""
    stock = nn.Sequential(nn.Conv1d(1, 64, 3), nn.GroupNorm(4, 64), nn.GELU(), nn.Conv1d(64, 1, 3)).to(device)
    patch = wb.accelerate(model := copy.deepcopy(stock))
    short, long = torch.randn(1, 1, 50, device=device), torch.randn(1, 1, 40_000, device=device)
    for _ in range(2):
        assert torch.equal(model(long), stock(long))
        assert "left to PyTorch, which is faster at this size" in repr(patch)
        assert_near(model(short), stock(short), 1e-5)
        assert "fused 2 convolutions" in repr(patch)
    runs.clear()
    stock[1] = model[1] = nn.Identity()
    assert_near(model(short), stock(short), 1e-5)
    assert_near(model(long), stock(long), 1e-5)
    assert runs[-2] is runs[-1]


def test_a_part_of_a_larger_model_is_fused_only_where_that_gains(device, runs):
    def block(middle):
        return nn.Sequential(nn.Conv1d(4, 16, 3), middle, nn.Conv1d(16, 4, 3))

    model = nn.ModuleDict({"plain": block(nn.ELU()), "normed": block(nn.GroupNorm(1, 16))}).to(device)
    patch = wb.accelerate(model)
    for part in model.values():
        part(torch.randn(1, 4, 50, device=device))
    assert len(runs) == 1
    assert [line.split(",")[0] for line in repr(patch).splitlines()[1:]] == [
        "  plain: fused 2 convolutions",
        "  normed: it is left to PyTorch",
    ]


def test_a_model_that_keeps_being_declined_skips_its_guards_and_still_recovers(runs, monkeypatch):
    model, x = small("cpu")
    patch, checks, check = wb.accelerate(model), [], StrictGuards.check
    monkeypatch.setattr(StrictGuards, "check", lambda *given: checks.append(1) or check(*given))
    with model.up.register_forward_hook(lambda *_: None), pytest.warns(RuntimeWarning, match="up has a hook"):
        assert len([model(x) for _ in range(40)]) > 4 * len(checks)
    for _ in range(16):
        model(x)
    assert (bool(runs), patch.skipped) == (True, {})


def test_the_patch_shows_the_graph_of_the_last_call(device):
    model, x = small(device, lambda self, x: F.group_norm(self.conv(x.relu()) + x, 1))
    patch = wb.accelerate(model)
    assert patch.graph is None
    model(x)
    assert [re.split(" {2,}", line) for line in str(patch.graph).splitlines()] == [
        ["%0 = input", "[2, 3, 21]"],
        ["%1 = to channels-last (%0)", "[2, 3, 21]", "up"],
        ["%2 = convolution + bias + ReLU (%1)", "[2, 4, 45]", "up"],
        ["%3 = convolution + bias + sum (%2)", "[2, 4, 45]", "conv"],
        ["%4 = to PyTorch's layout (%3)", "[2, 4, 45]"],
        ["%5 = group_norm (%4)", "[2, 4, 45]"],
        ["%6 = to channels-last (%5)", "[2, 4, 45]", "act"],
        ["%7 = alias-free Snake (%6)", "[2, 4, 45]", "act"],
        ["%8 = convolution + bias (%7)", "[2, 2, 33]", "post"],
        ["%9 = to PyTorch's layout (%8)", "[2, 2, 33]"],
    ]
    assert ("conv1d" in str(patch.graph.traced), "conv1d" in str(patch.graph.fused)) == (True, False)
    with torch.enable_grad():
        model(x)
    assert "= convolution + ReLU" in str(patch.graph)
    with pytest.warns(RuntimeWarning, match="runs its own forward"):
        model.double()(x.double())
    assert patch.graph is None


def test_a_reduction_to_one_number_is_listed_and_a_long_call_widens_no_other_row():
    model, x = small("cpu", lambda self, x: torch.stack([x.roll(at) for at in range(20)]).sum(0, True)[0] / x.max())
    patch = wb.accelerate(model)
    model(x)
    assert "left to PyTorch: roll, stack, sum, max" in str(patch)
    lines = str(patch.graph).splitlines()
    assert any(re.fullmatch(r"%\d+ = max \(%\d+\) +\[\]", line) for line in lines)
    assert ["stack" in line for line in lines if len(line) > 80] == [True]


def test_a_layer_is_drawn_before_and_after_fusion():
    need("ipywidgets")
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Sequential(nn.Conv1d(4, 4, 3), nn.ELU()), nn.Conv1d(4, 1, 1))
    patch = wb.accelerate(model)
    with pytest.raises(TypeError, match="after a call that ran fused"):
        wb.ui.plot_graph(patch.graph)
    model(torch.randn(1, 2, 9))
    row = wb.ui.plot_graph(patch.graph, "1").axes
    labels = [[each.get_text() for each in axes.texts if each.get_text()] for axes in row]
    assert labels == [["input", "conv1d", "elu"], ["input", "convolution + bias + ELU"]]
    assert [axes.get_title("left") for axes in row] == ["Before: 2 operations", "After: 1 operation"]
    with pytest.raises(ValueError, match="layer '3' has no operations"):
        wb.ui.plot_graph(patch.graph, "3")
    with pytest.raises(TypeError, match=r"layer must be a name .* got Sequential"):
        wb.ui.plot_graph(patch.graph, model[1])


def test_a_second_patch_on_a_block_leaves_the_lines_of_the_first():
    class Codec(nn.Sequential):
        def decode(self, x):
            return self[1](x)

    model = Codec(nn.Conv1d(2, 2, 1), nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)))
    first, _ = wb.accelerate(model), wb.accelerate(model[1])
    model(x := torch.randn(1, 2, 9)), model.decode(x)
    assert str(first).splitlines()[1:] == ["  (the model): fused 3 convolutions", "  decode(): fused 2 convolutions"]


def test_the_graph_of_a_block_has_the_models_names():
    model = nn.ModuleDict({"last": nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1))})
    patch = wb.accelerate(model)
    model["last"](torch.randn(1, 2, 9))
    assert [line.split()[-1] for line in str(patch.graph).splitlines() if "convolution" in line] == ["last.0", "last.1"]


def test_a_graph_that_reads_a_tensors_property_can_be_printed():
    model, x = small("cpu", lambda self, x: x.mT.softmax(1).mT)
    patch = wb.accelerate(model)
    model(x)
    assert [str(graph).count("%mT : ") for graph in (patch.graph.traced, patch.graph.fused)] == [1, 1]
