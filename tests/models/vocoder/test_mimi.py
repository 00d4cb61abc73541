"""Mimi with its real weights, on real speech."""

import pytest
import torch

import workbench as wb
from tests.helpers import assert_near, missing, need
from tests.models.vocoder.small import steps_of


@pytest.fixture
def mimi(device):
    try:
        return need("transformers").MimiModel.from_pretrained("kyutai/mimi").to(device)
    except OSError as error:
        missing(str(error))


def test_real_mimi_encodes_and_decodes_speech_on_our_kernels(mimi, device, runs):
    speech = torch.from_numpy(wb.load_audio(wb.bench.clip(), rate=24000))[None, None, : 3 * 24000].to(device)
    codes = mimi.encode(speech).audio_codes
    audio = mimi.decode(codes).audio_values
    assert (audio[..., : speech.shape[-1]] - speech).norm() < 0.5 * speech.norm(), "these are not the real weights"
    patch = wb.accelerate(mimi)
    # After a tie, the frame's later codebooks quantise another residual.
    assert (mimi.encode(speech).audio_codes != codes).any(1).sum() <= 1
    assert_near(mimi.decode(codes).audio_values, audio, 1e-5)
    assert ([steps_of(each)["convolution"] for each in runs], patch.skipped) == ([17, 17], {})
    assert repr(patch).count("fused 17 convolutions") == 2
