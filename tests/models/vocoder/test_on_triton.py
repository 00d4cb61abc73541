"""Whole models on the Triton kernels. With no GPU, test_triton_without_gpu.py runs this in the interpreter."""

import pytest
import torch

import workbench as wb
from tests import zoo
from tests.helpers import assert_near
from tests.models.vocoder.test_tracer import TRACED, build
from workbench.models.vocoder.engine import Engine
from workbench.models.vocoder.fusion_pass import fuse
from workbench.models.vocoder.tracer import trace

pytestmark = [pytest.mark.backends("triton"), pytest.mark.filterwarnings("ignore::FutureWarning")]


def check(model, x):
    wb.accelerate(model, graphs=False)
    engine = Engine(fuse(trace(model, "__call__", (x,), {}, x.device), x.device, "triton", {}), x.device)
    torch.manual_seed(0)
    found = engine([x[..., 2:]])
    torch.manual_seed(0)
    assert_near(found, model(x[..., 2:]), 1e-5)


@pytest.mark.parametrize("name", ["BigVGAN, linear Snake, AMPBlock2", "SNAC"])
def test_a_real_class(where, name):
    model, x = zoo.build(name, where.device)
    check(model, x[:1, :, :6])


@pytest.mark.parametrize(
    "middle", [TRACED["padding to a multiple"], lambda self, x: torch.nn.functional.instance_norm(x) * self.alpha]
)
def test_strides_crops_and_norms(where, middle):
    check(build(where.device, middle), torch.randn(2, 3, 20, device=where.device))
