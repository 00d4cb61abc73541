"""Other people's vocoders and codecs with random weights, each called as its users call it.

The classes come from transformers, diffusers, snac, kokoro, vocos and chatterbox-tts, which we do not depend on.
"""

import contextlib
import copy
import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..graph.generators import PrivateDraws
from ..graph.module_state import clone_module
from ..kernels._common.torch_internals import tensors_in

Inputs = dict[str, Any]
_IMPORTED_ALONE: dict[str, ModuleType] = {}


class Codec(NamedTuple):
    """Holds a model, the method that its users call, and a function that makes that method's inputs."""

    model: nn.Module
    method: str
    frame_rate: float  # frames per second of audio
    inputs: Callable[[int, int], Inputs]  # makes the keyword arguments for a number of clips and of frames

    def frames(self, seconds: float) -> int:
        return max(2, round(seconds * self.frame_rate))

    def run(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """Call the model, and return its largest floating-point result: the waveform, or an encoder's latents."""
        results = tensors_in(getattr(model, self.method)(**inputs))
        return max((each for each in results if each.is_floating_point()), key=Tensor.numel)

    def copy(self) -> nn.Module:
        """Return a copy of the model. `copy.deepcopy` fails on a fresh model with the deprecated `weight_norm`."""
        return clone_module(self.model, lambda _, tensor: copy.deepcopy(tensor))


def import_alone(name: str, unused: Iterable[str] = ()) -> ModuleType:
    """Import a module without its packages' `__init__`, which in a TTS package loads all its text processing.

    `unused` names the modules that it imports for parts that we do not run. They need not be installed.
    """
    package, before = name.partition(".")[0], set(sys.modules)
    sys.modules.update(mocks := {each: mock.Mock() for each in unused if each not in before})
    try:
        for depth in range(1, name.count(".") + 1):
            if (parent := ".".join(name.split(".")[:depth])) not in sys.modules:
                if (spec := importlib.util.find_spec(parent)) is None:
                    raise ModuleNotFoundError(f"No module named {parent!r}")
                sys.modules[parent] = importlib.util.module_from_spec(spec)
        return importlib.import_module(name)
    finally:
        for added in set(sys.modules) - before:
            if added.partition(".")[0] == package or added in mocks:
                _IMPORTED_ALONE[added] = sys.modules.pop(added)


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Put what `import_alone` has imported into `sys.modules` meanwhile, as `torch.compile` finds modules by name."""
    sys.modules.update(added := {name: each for name, each in _IMPORTED_ALONE.items() if name not in sys.modules})
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]


def _transformers(family: str) -> Any:
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def _dac(small: bool, encode: bool) -> Codec:
    sizes = {"encoder_hidden_size": 2, "downsampling_ratios": [2, 4], "decoder_hidden_size": 16, "n_codebooks": 2}
    package = _transformers("dac")
    model = package.DacModel(config := package.DacConfig(**sizes if small else {}))
    if encode:
        return Codec(
            model, "encode", 86.13, lambda b, n: {"input_values": torch.randn(b, 1, n * config.hop_length) / 4}
        )
    return Codec(model, "decode", 86.13, lambda b, n: {"audio_codes": torch.randint(1024, (b, config.n_codebooks, n))})


def _import_snac() -> ModuleType:
    """Import snac, which decorates its Snake with `torch.jit.script`. Torch 2.16 no longer has that function.

    There, `torch.jit.__getattr__` supplies a decorator that does nothing, and only to this thread.
    """
    if hasattr(torch.jit, "script") or "snac" in sys.modules:
        return importlib.import_module("snac")
    thread, original = threading.get_ident(), vars(torch.jit).get("__getattr__")

    def lookup(name: str) -> Any:
        if name == "script" and threading.get_ident() == thread:
            return lambda function: function
        if original is None:
            raise AttributeError(f"module 'torch.jit' has no attribute {name!r}")
        return original(name)

    with mock.patch.object(torch.jit, "__getattr__", lookup, create=True):
        return importlib.import_module("snac")


def _snac(small: bool) -> Codec:
    package = _import_snac()
    sizes = (2, [2, 3], None, 16, [3, 2]) if small else (48, [2, 4, 8, 8], None, 1024, [8, 8, 4, 2])
    model = package.SNAC(24000, *sizes, attn_window_size=None, vq_strides=[4, 2, 1])
    return Codec(model, "decode", 11.72, lambda b, n: {"codes": [torch.randint(4096, (b, n * k)) for k in (1, 2, 4)]})


def _oobleck(small: bool, encode: bool) -> Codec:
    sizes = {
        "encoder_hidden_size": 4,
        "downsampling_ratios": [2, 4],
        "channel_multiples": [1, 2],
        "decoder_channels": 4,
    }
    model = importlib.import_module("diffusers").AutoencoderOobleck(**sizes if small else {})
    if encode:
        hop = int(model.hop_length)
        return Codec(model.encoder, "__call__", 21.53, lambda b, n: {"hidden_state": torch.randn(b, 2, n * hop) / 4})
    return Codec(model, "decode", 21.53, lambda b, n: {"z": torch.randn(b, 64, n)})


def _qwen3(small: bool) -> Codec:
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "decoder_dim": 16}
    package, rates = _transformers("qwen3_omni_moe"), {"upsample_rates": (3, 2), "upsampling_ratios": (2,)}
    model = package.Qwen3OmniMoeCode2Wav(package.Qwen3OmniMoeCode2WavConfig(**{**sizes, **rates} if small else {}))
    return Codec(model, "__call__", 12.5, lambda b, n: {"codes": torch.randint(2048, (b, 16, n))})


def _qwen25(small: bool) -> Codec:
    sizes = {"upsample_initial_channel": 16, "upsample_rates": [3, 2], "upsample_kernel_sizes": [7, 4]}
    package = _transformers("qwen2_5_omni")
    model = package.Qwen2_5OmniToken2WavBigVGANModel(package.Qwen2_5OmniBigVGANConfig(**sizes if small else {}))
    return Codec(model, "__call__", 100, lambda b, n: {"mel_spectrogram": torch.randn(b, 80, n)})


def _ltx2(small: bool) -> Codec:
    sizes = {"hidden_channels": 16, "upsample_kernel_sizes": [7, 4], "upsample_factors": [3, 2]}
    model = importlib.import_module("diffusers.pipelines.ltx2.vocoder").LTX2Vocoder(**sizes if small else {})
    return Codec(model, "__call__", 100, lambda b, n: {"hidden_states": torch.randn(b, 2, n, 64)})


def _hifigan(small: bool) -> Codec:
    sizes = {"upsample_initial_channel": 16, "upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]}
    package = _transformers("speecht5")
    model = package.SpeechT5HifiGan(package.SpeechT5HifiGanConfig(**sizes if small else {}))
    return Codec(model, "__call__", 62.5, lambda b, n: {"spectrogram": torch.randn(b, n, 80).squeeze(0)})


def _mimi(small: bool) -> Codec:
    sizes = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [3, 2], "frame_rate": 2000, "codebook_dim": 8}
    sizes |= {"vector_quantization_hidden_dimension": 8, "upsample_groups": 16, "num_hidden_layers": 1}
    package, sizes = _transformers("mimi"), sizes | {"intermediate_size": 16, "codebook_size": 32}
    model = package.MimiModel(config := package.MimiConfig(**sizes if small else {}))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # the codebooks start as zeros
            buffer.normal_()
    return Codec(model, "decode", 12.5, lambda b, n: {"audio_codes": torch.randint(config.codebook_size, (b, 8, n))})


def _encodec(small: bool) -> Codec:
    sizes = {"num_filters": 4, "hidden_size": 8, "upsampling_ratios": [3, 2], "target_bandwidths": [320.0]}
    package = _transformers("encodec")
    model = package.EncodecModel(package.EncodecConfig(**sizes if small else {}))
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_()  # the codebooks start as zeros
    return Codec(
        model, "decode", 75, lambda b, n: {"audio_codes": torch.randint(1024, (1, b, 8, n)), "audio_scales": [None]}
    )


def _univnet(small: bool) -> Codec:
    sizes: dict[str, Any] = {"model_hidden_channels": 4, "kernel_predictor_num_blocks": 1}
    sizes |= {"resblock_kernel_sizes": [3, 3], "resblock_stride_sizes": [4, 2], "resblock_dilation_sizes": [[1, 3]] * 2}
    package = _transformers("univnet")
    model = package.UnivNetModel(package.UnivNetConfig(**sizes if small else {}))
    return Codec(model, "__call__", 93.75, lambda b, n: {"input_features": torch.randn(b, n, 100)})


def _vocos(small: bool) -> Codec:
    """Build the published 24 kHz Vocos, without its mel spectrogram."""
    unused = ("encodec", "torchaudio", "torchaudio.functional.functional")
    package, models, heads = (import_alone(f"vocos.{name}", unused) for name in ("pretrained", "models", "heads"))
    width, layers, fft = (16, 2, 32) if small else (512, 8, 1024)
    backbone, head = (
        models.VocosBackbone(100, width, 3 * width, layers),
        heads.ISTFTHead(width, fft, fft // 4, "center"),
    )
    model = package.Vocos(nn.Identity(), backbone, head)
    return Codec(model, "decode", 93.75, lambda b, n: {"features_input": torch.randn(b, 100, n)})


def _hift(small: bool) -> Codec:
    predictor = import_alone("chatterbox.models.s3gen.f0_predictor").ConvRNNF0Predictor(
        cond_channels=8 if small else 512
    )
    model = import_alone("chatterbox.models.s3gen.hifigan").HiFTGenerator(
        base_channels=16 if small else 512, sampling_rate=24000, upsample_rates=[8, 5, 3],
        upsample_kernel_sizes=[16, 11, 7], source_resblock_kernel_sizes=[7, 7, 11],
        source_resblock_dilation_sizes=[[1, 3, 5]] * 3, f0_predictor=predictor,
    )  # fmt: skip
    return Codec(model, "inference", 50, lambda b, n: {"speech_feat": torch.randn(b, 80, n)})


KOKORO_SIZES = {
    **{"upsample_rates": [10, 6], "upsample_kernel_sizes": [20, 12], "upsample_initial_channel": 512},
    **{"resblock_kernel_sizes": [3, 7, 11], "resblock_dilation_sizes": [[1, 3, 5]] * 3},
    **{"gen_istft_n_fft": 20, "gen_istft_hop_size": 5},
}


def _kokoro(small: bool) -> Codec:
    """Build Kokoro's decoder. Its widths are fixed, so the small version is only the generator inside it."""
    package = import_alone("kokoro.istftnet")

    def pitch(b: int, frames: int) -> Tensor:
        return 150 + 20 * torch.randn(b, frames)

    if small:
        model = package.Generator(8, **KOKORO_SIZES | {"upsample_initial_channel": 16})
        return Codec(
            model, "__call__", 80, lambda b, n: {"x": torch.randn(b, 16, n), "s": torch.randn(b, 8), "f0": pitch(b, n)}
        )

    def inputs(b: int, n: int) -> Inputs:
        return {
            "asr": torch.randn(b, 512, n),
            "F0_curve": pitch(b, 2 * n),
            "N": torch.randn(b, 2 * n),
            "s": torch.randn(b, 128),
        }

    return Codec(package.Decoder(512, 128, 80, **KOKORO_SIZES), "__call__", 40, inputs)


BUILDERS: dict[str, Callable[[bool], Codec]] = {
    "DAC decode": lambda small: _dac(small, encode=False),
    "DAC encode": lambda small: _dac(small, encode=True),
    "SNAC": _snac,
    "Oobleck decode": lambda small: _oobleck(small, encode=False),
    "Oobleck encode": lambda small: _oobleck(small, encode=True),
    "Qwen3-Omni": _qwen3,
    "Qwen2.5-Omni": _qwen25,
    "LTX-2": _ltx2,
    "HiFi-GAN": _hifigan,
    "Mimi": _mimi,
    "HiFT": _hift,
    "Kokoro": _kokoro,
    "EnCodec": _encodec,
    "UnivNet": _univnet,
    "Vocos": _vocos,
}


def _vits() -> Codec:
    package = _transformers("vits")
    return Codec(
        package.VitsHifiGan(package.VitsConfig()),
        "__call__",
        62.5,
        lambda b, n: {"spectrogram": torch.randn(b, 192, n)},
    )


def _xcodec2() -> Codec:
    package = _transformers("xcodec2")
    model = package.Xcodec2Encoder(package.Xcodec2Config())
    return Codec(model, "__call__", 50, lambda b, n: {"hidden_state": torch.randn(b, 1, n * 320) / 4})


def _vibevoice() -> Codec:
    package = _transformers("vibevoice_acoustic_tokenizer")
    model = package.VibeVoiceAcousticTokenizerDecoderModel(package.VibeVoiceAcousticTokenizerConfig().decoder_config)
    return Codec(model, "__call__", 7.5, lambda b, n: {"hidden_states": torch.randn(b, 64, n)})


def _longcat() -> Codec:
    model = importlib.import_module("diffusers").LongCatAudioDiTVae(strides=[2, 4, 4, 8, 8])
    return Codec(model, "decode", 11.72, lambda b, n: {"latents": torch.randn(b, 64, n)})


# No tile was chosen for these, so they show what to expect of a model that is not in BUILDERS. Only VibeVoice has
# shaped a pass: the one that keeps an RMS norm channels-last.
UNTUNED: dict[str, Callable[[], Codec]] = {
    "VITS": _vits,
    "Xcodec2 encode": _xcodec2,
    "LongCat decode": _longcat,
    "VibeVoice decode": _vibevoice,
}


@torch.no_grad()
def randomise(model: nn.Module) -> nn.Module:
    """Redraw the weights at a useful scale, and return the model in eval mode.

    Some models start with weights so small that Snake is linear, and with zero biases, which would hide a wrong kernel.
    """
    for name, parameter in model.named_parameters():
        if {"alpha", "beta", "alpha1", "alpha2"} & {*name.split(".")[-2:]}:
            parameter.add_(0.25 * torch.randn_like(parameter).clamp(-2, 2))
        elif parameter.ndim == 3 and name.endswith(("weight_g", "original0")):
            parameter.uniform_(0.4, 0.7)
        elif parameter.ndim == 3 and name.endswith("weight"):
            parameter.normal_(0, 0.6 * parameter[0].numel() ** -0.5)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.05)
    return model.eval()


def build(name: str, small: bool = False) -> Codec:
    """Build a codec, with the same weights every time. Raises ImportError if its package is missing."""
    with PrivateDraws(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from the deprecated `weight_norm`
        codec = UNTUNED[name]() if name in UNTUNED else BUILDERS[name](small)
        randomise(codec.model)
    return codec
