import pytest
import torch
import whisper
from whisper.model import disable_sdpa

from workbench.alignment.core import cross_attention

HEADS = [(1, 1), (0, 0), (1, 0)]


def small_model():
    torch.manual_seed(0)
    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 32, 2, 1, 51865, 448, 32, 2, 3))
    torch.nn.init.normal_(model.decoder.positional_embedding)
    return model.eval()


def whispers_own(model, features, tokens, frames):
    """The cross-attention of HEADS, and the logits, from one plain call of Whisper's decoder."""
    found = []
    hooks = [
        block.cross_attn.register_forward_hook(lambda _, inputs, outputs: found.append(outputs[1][0]))
        for block in model.decoder.blocks
    ]
    with disable_sdpa():
        logits = model.decoder(torch.tensor([tokens]), features[None])[0]
    for hook in hooks:
        hook.remove()
    return torch.stack([found[layer][head, :, :frames].softmax(-1) for layer, head in HEADS]), logits


@pytest.mark.parametrize("max_positions", [1536, 60])
@pytest.mark.parametrize("history", ["preceding", "shorter", "unrelated"])
@torch.no_grad()
def test_packed_chunks_give_what_whisper_gives_for_each_alone(history, max_positions, monkeypatch):
    monkeypatch.setattr(cross_attention, "_MAX_POSITIONS", max_positions)
    model, features, frames = small_model(), torch.randn(3, 50, 32), [50, 7, 31]
    texts = [torch.randint(1000, (40,)).tolist(), [5], [7] * 20]
    contexts = {
        "preceding": lambda text, start: text[:start],
        "shorter": lambda text, start: text[: start // 2] + text[start - 2 : start],
        "unrelated": lambda text, start: [start] * 3,
    }
    histories = [lambda start, text=text: contexts[history](text, start) for text in texts]
    forcer = cross_attention.TeacherForcer(model, features, frames, "en")
    attention, states = forcer.run(texts, HEADS, max_chunk=10, histories=histories)
    for at, text in enumerate(texts):
        expected = []
        for start in range(0, len(text), 10):
            prefix = forcer.sot_sequence + (histories[at](start) if start else [])
            own, logits = whispers_own(model, features[at], prefix + text[start : start + 10], frames[at])
            first = len(prefix) if start else 0
            expected.append((own[:, first:], logits[first:, :100]))
        torch.testing.assert_close(attention[at], torch.cat([each for each, _ in expected], 1))
        logits = model.decoder.ln(states[at]) @ model.decoder.token_embedding.weight[:100].T
        torch.testing.assert_close(logits, torch.cat([each for _, each in expected]), atol=1e-4, rtol=1e-4)
