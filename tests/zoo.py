"""Other people's models, built small, with random weights and random α and β. Each builder gives (model, input)."""

from unittest import mock

import torch

from tests.helpers import need


def randomised(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.rpartition(".")[2] in ("alpha", "beta"):
                parameter.add_(0.25 * torch.randn_like(parameter))
            elif parameter.ndim == 3 and name.endswith(
                ("weight", "weight_g")
            ):  # some start so small that Snake is linear
                parameter.normal_(0, 0.7 * parameter[0].numel() ** -0.5)
    return model.eval()


def bigvgan(**changes):
    package = need("bigvgan")
    config = {
        "num_mels": 10,
        "upsample_initial_channel": 16,
        "upsample_rates": [4, 2],
        "upsample_kernel_sizes": [8, 4],
        "resblock": "1",
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
        "activation": "snakebeta",
        "snake_logscale": True,
    }
    return package.BigVGAN(package.AttrDict(config | changes)), torch.randn(2, 10, 13)


def activation(channels=3, **options):
    """BigVGAN's Activation1d, alone."""
    act = need("bigvgan.activations").SnakeBeta(channels, alpha_logscale=True)
    return randomised(need("bigvgan.alias_free_activation.torch.act").Activation1d(act, **options))


def other_filters(name, channels=4):
    """BigVGAN's Activation1d with another member of the family. The causal ones differ in their padding alone."""
    up, down, ratio, causal = OTHER_FILTERS[name]
    module = activation(channels, up_ratio=ratio, down_ratio=ratio, up_kernel_size=up, down_kernel_size=down)
    if causal:
        module.downsample.lowpass.pad_left, module.downsample.lowpass.pad_right = down - 1, 0
    if causal is True:  # its own symmetric padding then leaves no input from the future in the result
        upsample, crop = module.upsample, module.upsample.pad_left + module.upsample.pad_right
        upsample.pad_left, upsample.pad_right = ratio * upsample.pad, crop - ratio * upsample.pad
    return module


OTHER_FILTERS = {
    "longer, at four times the rate": (24, 18, 4, False),
    "causal": (12, 12, 2, True),
    "causal downsampling": (8, 16, 2, "down"),
}


def qwen():
    module = need("transformers.models.qwen2_5_omni.modeling_qwen2_5_omni")
    sizes = {"upsample_rates": [3, 2], "upsample_kernel_sizes": [7, 4], "resblock_kernel_sizes": [3]}
    config = module.Qwen2_5OmniBigVGANConfig(mel_dim=10, upsample_initial_channel=16, **sizes)
    return module.Qwen2_5OmniToken2WavBigVGANModel(config), torch.randn(1, 10, 13)


def dac():
    module = need("transformers.models.dac.modeling_dac")
    config = module.DacConfig(encoder_hidden_size=2, downsampling_ratios=[2, 4], decoder_hidden_size=16)
    return module.DacDecoder(config), torch.randn(2, config.hidden_size, 13)


def xcodec2():
    module = need("transformers.models.xcodec2.modeling_xcodec2")
    config = module.Xcodec2Config(encoder_hidden_size=4, downsampling_ratios=[2, 5])
    return module.Xcodec2Encoder(config), torch.randn(2, 1, 130)


def oobleck():
    module = need("diffusers.models.autoencoders.autoencoder_oobleck")
    return module.OobleckDecoder(4, 6, 2, [4, 2], [1, 2]), torch.randn(2, 6, 13)


def ltx2(act_fn="snakebeta"):
    sizes = {"upsample_kernel_sizes": [4], "upsample_factors": [2], "resnet_kernel_sizes": [3]}
    vocoder = need("diffusers.pipelines.ltx2.vocoder").LTX2Vocoder
    return vocoder(8, 16, **sizes, resnet_dilations=[[1, 3]], act_fn=act_fn, antialias=True), torch.randn(1, 2, 13, 4)


def minimax_h3():
    module = need("diffusers.models.autoencoders.autoencoder_kl_minimax_h3_audio")
    return module.MiniMaxH3AudioBigVGANDecoder(6, 16, (5, 2), (9, 4), (3,), ((1, 3, 5),)), torch.randn(2, 6, 13)


def snac():
    sizes = {"encoder_dim": 2, "encoder_rates": [2, 3], "decoder_dim": 16, "decoder_rates": [3, 2]}
    # snac decorates its Snake with torch.jit.script, which torch 2.16 no longer has.
    with mock.patch.object(torch.jit, "script", getattr(torch.jit, "script", lambda function: function), create=True):
        package = need("snac")
    return package.SNAC(**sizes, attn_window_size=None, vq_strides=[1]).decoder, torch.randn(2, 8, 13)


BUILDERS = {
    "BigVGAN": bigvgan,
    "BigVGAN, linear Snake, AMPBlock2": lambda: bigvgan(activation="snake", snake_logscale=False, resblock="2"),
    "Qwen2.5-Omni": qwen,
    "DAC": dac,
    "Xcodec2": xcodec2,
    "Oobleck": oobleck,
    "LTX-2": ltx2,
    "MiniMax H3": minimax_h3,
    "SNAC": snac,
}


def build(name, device="cpu"):
    model, x = BUILDERS[name]()
    return randomised(model).to(device), x.to(device)
