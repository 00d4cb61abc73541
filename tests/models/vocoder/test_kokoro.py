"""Kokoro with its real weights, which are read from its ONNX export."""

import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly
from torch import nn

import workbench as wb
from tests.helpers import assert_near, missing, need
from workbench.bench.codecs import KOKORO_SIZES, import_alone

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:dropout option")
REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
PHONEMES, SENTENCE = "ðə kwˈɪk bɹˈWn fˈɑks ʤˈʌmps ˈOvəɹ ðə lˈAzi dˈɔɡ.", "the quick brown fox jumps over the lazy dog"
CONFIG = {
    **{"n_token": 178, "hidden_dim": 512, "style_dim": 128, "n_layer": 3, "max_dur": 50, "dropout": 0.2, "n_mels": 80},
    **{"text_encoder_kernel_size": 5, "istftnet": KOKORO_SIZES},
    "plbert": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 2048, "num_hidden_layers": 12},
}


def exported_weights(graph):
    """By the end of their names in PyTorch. Those that the export folded are named after the node that reads them."""
    arrays = {each.name: torch.tensor(need("onnx.numpy_helper").to_array(each)) for each in graph.initializer}
    found = {name.partition(".")[2]: array for name, array in arrays.items()}
    for node in graph.node:
        operands = [arrays.get(name) for name in node.input]
        parts = node.name.split("/")[2:-1]
        path = ".".join(a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}."))
        path = f"predictor.{path}" if re.match(r"(F0|N)\.|shared", path) else path
        if node.op_type in ("Conv", "ConvTranspose", "MatMul") and operands[1] is not None:
            found.setdefault(f"{path}.weight", operands[1].T if node.op_type == "MatMul" else operands[1])
        elif node.op_type == "LSTM":
            for direction, suffix in enumerate(["", "_reverse"]):
                tensors = operands[1][direction], operands[2][direction], *operands[3][direction].chunk(2)
                for name, tensor in zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], tensors, strict=True):
                    i, o, f, c = tensor.chunk(4)
                    found[f"{path}.{name}_l0{suffix}"] = torch.cat([i, f, c, o])
    return found


@pytest.fixture
def kokoro(monkeypatch):
    monkeypatch.setitem(sys.modules, "loguru", mock.MagicMock())
    try:
        files = [hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")]
        package = import_alone("kokoro.model")
    except (OSError, ImportError) as error:
        missing(f"Kokoro cannot be loaded: {error}")
    torch.save({}, checkpoint := io.BytesIO())
    checkpoint.seek(0)
    vocabulary = json.loads(Path(files[1]).read_bytes())["model"]["vocab"]
    model = package.KModel(REPOSITORY, CONFIG | {"vocab": vocabulary}, checkpoint).eval()
    for module in model.modules():
        if hasattr(module, "weight_g"):
            nn.utils.remove_weight_norm(module)
    left_out = model.load_state_dict(exported_weights(need("onnx").load(files[0]).graph), strict=False).missing_keys
    assert not [name for name in left_out if not re.search(r"\.norm\.|pooler", name)]
    return model


def speak(model, style):
    torch.manual_seed(0)
    return model(PHONEMES, style)


def test_the_decoders_waveform_matches_stocks(kokoro, device):
    style = 0.1 * torch.randn(1, 256)
    expected = speak(kokoro.to(device), style)
    patch = wb.accelerate(kokoro.decoder)
    assert_near(speak(kokoro, style), expected, 1e-4)
    assert "fused 72 convolutions, 58 instance norms, 48 Snakes" in repr(patch)


@pytest.fixture
def voice(tmp_path):
    """The export has no voices. The JavaScript package has, with a style for each number of phonemes."""
    if not (npm := shutil.which("npm")):
        missing("Kokoro's voices are fetched with npm")
    subprocess.run([npm, "pack", "--silent", "kokoro-js@1.2.1"], cwd=tmp_path, check=True)
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as archive:
        styles = bytearray(archive.extractfile("package/voices/af_heart.bin").read())
    return torch.frombuffer(styles, dtype=torch.float32).view(-1, 1, 256)[len(PHONEMES) - 1]


@pytest.mark.matrix
def test_whisper_hears_the_same_sentence(kokoro, voice, tiny, device):
    def heard(audio):
        text = tiny.transcribe(resample_poly(audio.numpy(), 2, 3), language="en", temperature=0, fp16=False)["text"]
        return " ".join(re.findall(r"\w+", text.lower()))

    def spectrogram(audio):
        return torch.stft(audio, 512, window=torch.hann_window(512), return_complex=True).abs()

    expected = speak(kokoro.to(device), voice)
    with wb.accelerate(kokoro.decoder):
        assert_near(speak(kokoro, voice), expected, 1e-4)
    # With the whole model, our kernels also predict the pitch, whose rounding adds up in the sine source's phase.
    wb.accelerate(kokoro)
    with pytest.warns(RuntimeWarning, match="TextEncoder runs layer by layer"):
        found = speak(kokoro, voice)
    assert_near(spectrogram(found), spectrogram(expected), 0.03)
    assert heard(found) == heard(expected) == SENTENCE
