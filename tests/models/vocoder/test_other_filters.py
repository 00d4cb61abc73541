"""`accelerate` fuses BigVGAN's activation with other filters, ratios and padding."""

import copy

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.helpers import assert_near
from tests.models.streaming.common import streamed
from tests.models.vocoder.small import small
from workbench.graph import ops
from workbench.models.state import activation_of

pytestmark = [pytest.mark.parametrize("name", zoo.OTHER_FILTERS), pytest.mark.filterwarnings("ignore::FutureWarning")]


def test_in_a_graph_and_in_a_stream(device, name, runs):
    stock, x = small(device, act=zoo.other_filters(name))
    wb.accelerate(fast := copy.deepcopy(stock))
    assert activation_of(fast.act).variant[1:] == zoo.OTHER_FILTERS[name][2:]
    for frames in (21, 8, 20):
        assert_near(fast(x[..., :frames]), stock(x[..., :frames]), 1e-5)
    assert [node.target for node in runs[-1].graph.calls].count(ops.alias_free_snake) == 1
    x = torch.randn(1, 3, 90, device=device)
    assert_near(streamed(fast, x), stock(x), 1e-5)


@torch.enable_grad()
def test_in_training(device, name, kernel_calls):
    stock, x = zoo.other_filters(name).to(device), torch.randn(2, 4, 45, device=device, requires_grad=True)
    patch = wb.accelerate(fast := copy.deepcopy(stock))
    assert patch.changed == [""]
    ours, theirs = (torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()]) for each in (fast, stock))
    assert kernel_calls
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected, 1e-4)
