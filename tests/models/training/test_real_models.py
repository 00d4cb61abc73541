"""Other people's generators and discriminators train as their stock classes do."""

import pytest
import torch

import workbench as wb
from tests.helpers import assert_near, in_matrix, missing
from tests.models.training.common import ROUNDS, loss_of
from workbench.bench import codecs
from workbench.kernels._common.torch_internals import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:A window was not provided")


def assert_trains_alike(stock, ours, device, call):
    patch = wb.accelerate(ours.to(device).train())
    for step in range(ROUNDS[device]):
        gradients = []
        for model in (stock.to(device).train(), ours):
            torch.manual_seed(step)
            model.zero_grad()
            loss_of(tensors_in(call(model))).backward()
            gradients.append([each.grad for each in model.parameters()])
        assert [each is None for each in gradients[0]] == [each is None for each in gradients[1]]
        assert_near(*[torch.cat([x.flatten() for x in each if x is not None]) for each in gradients[::-1]], 1e-3)
    assert "in training: fused" in repr(patch)
    assert not patch.skipped


@pytest.mark.parametrize(
    "name",
    ["DAC encode", "SNAC", "HiFi-GAN", "EnCodec", *in_matrix("Oobleck decode", "Qwen2.5-Omni", "UnivNet", "Kokoro")],
)
def test_a_generator(device, name):
    try:
        codec = codecs.build(name, small=True)
    except ImportError as error:
        missing(error)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), codec.inputs(2, 6))
    assert_trains_alike(codec.model, codec.copy(), device, lambda model: getattr(model, codec.method)(**inputs))


@pytest.mark.parametrize("name", ["MultiPeriodDiscriminator", "MultiResolutionDiscriminator"])
def test_a_discriminator_of_bigvgans(device, name):
    try:
        package = codecs.import_alone(
            "bigvgan.discriminators", ("torchaudio", "torchaudio.transforms", "matplotlib.pylab")
        )
    except ImportError as error:
        missing(error)
    config = package.AttrDict(
        mpd_reshapes=[2, 7], discriminator_channel_mult=0.125, use_spectral_norm=False, resolutions=[[64, 16, 32]] * 3
    )
    models = [torch.manual_seed(0) and getattr(package, name)(config) for _ in range(2)]
    assert_trains_alike(*models, device, lambda model: model(*torch.randn(2, 2, 1, 300, device=device)))
