import copy

import pytest
import torch
import torch.nn.functional as F
import whisper

from workbench.alignment.core import cpu_kernels, cross_attention
from workbench.kernels.attention import cpu as attention
from workbench.kernels.linear import cpu as linear


@pytest.fixture
def calls(monkeypatch):
    """Turn our kernels on, whatever the CPU, and list those that run."""
    found = []
    monkeypatch.setattr(linear, "BEATS_BLAS", True)
    for module, name in ((linear, "run"), (attention, "attention")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, run=original: found.append(name) or run(*given))
    return found


def test_teacher_forcing_gives_what_pytorch_gives_and_runs_hooks(calls, monkeypatch):
    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 128, 2, 1, 51865, 448, 128, 2, 2)).eval()
    torch.nn.init.normal_(model.decoder.positional_embedding)
    torch.nn.init.normal_(model.decoder.token_embedding.weight, std=0.1)
    model.decoder.blocks[0].mlp[0].register_forward_hook(lambda module, inputs, output: -output)
    features, texts = torch.randn(2, 70, 128), [torch.randint(1000, (90,)).tolist(), [5, 6]]

    def results():
        forcer = cross_attention.TeacherForcer(model, features, [70, 33], "en")
        found, states = forcer.run(texts, [(1, 1), (0, 0)], max_chunk=40)
        return found, states, [torch.from_numpy(each).log() for each in forcer.token_probabilities(states, texts)]

    ours, count = results(), len(calls)
    assert (calls.count("run"), calls.count("attention")) == (21, 4 * attention.has_attention(64))
    monkeypatch.setattr(linear, "BEATS_BLAS", False)
    torch.testing.assert_close(ours, results(), atol=2e-5, rtol=1e-4)
    assert len(calls) == count


def test_other_calls_are_left_to_pytorch(calls):
    x, layer, qkv = torch.randn(1, 2, 64, 64), torch.nn.Linear(64, 3), torch.randn(3, 1, 2, 64, 64)
    weight, wide = layer.weight.detach(), copy.deepcopy(layer).double().requires_grad_(False)
    cases = [
        lambda: layer(x).grad_fn is not None,
        lambda: wide(x.double()),
        lambda: F.linear(x, weight[0]),
        lambda: F.linear(x, weight, x.new_ones(1)),
        lambda: torch.autocast("cpu")(F.linear)(x, weight),
        lambda: F.scaled_dot_product_attention(*qkv, is_causal=True),
        lambda: F.scaled_dot_product_attention(*qkv, scale=1.0),
        lambda: F.scaled_dot_product_attention(*qkv, x[:, :1]),
        lambda: F.scaled_dot_product_attention(*qkv, x > -1),
        lambda: F.scaled_dot_product_attention(*qkv.mT),
        lambda: F.scaled_dot_product_attention(*qkv[:, 0]),
        lambda: F.scaled_dot_product_attention(*qkv[..., :24]),
    ]
    expected = [case() for case in cases]
    with cpu_kernels.our_kernels_for(x):
        torch.testing.assert_close([case() for case in cases], expected, atol=0, rtol=0)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x, weight[:, 1:])
    assert not calls
