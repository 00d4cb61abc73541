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


def test_real_mimi_streams_speech_frame_by_frame_in_both_directions(mimi, device):
    """The clip is longer than the attention window of 10 s, and ends in the middle of a frame."""
    speech = torch.from_numpy(wb.load_audio(wb.bench.clip(), rate=24000)).tile(2)[None, None, :260_000].to(device)
    codes = mimi.encode(speech).audio_codes
    audio = mimi.decode(codes).audio_values
    stateless = torch.cat([mimi.decode(frame).audio_values for frame in codes[..., :20].split(1, -1)], -1)
    assert (stateless - audio[..., : 20 * 1920]).norm() > 0.3 * audio[..., : 20 * 1920].norm()
    wb.accelerate(mimi)
    encoder, decoder = wb.Stream(mimi.encode), wb.Stream(mimi.decode)
    found = [*map(encoder.push, speech.split(1920, -1)), encoder.flush()]
    assert [each.shape[2] for each in found] == [1] * 135 + [0, 1]
    assert (torch.cat(found, -1) != codes).any(1).sum() <= 2  # ties
    parts = list(map(decoder.push, codes.split(1, -1)))
    assert ({part.shape[2] for part in parts}, encoder.lookahead, decoder.lookahead) == ({1920}, 0, 0)
    assert_near(torch.cat([*parts, decoder.flush()], -1), audio, 1e-5)
