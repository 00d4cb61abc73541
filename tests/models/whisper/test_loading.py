"""`load_whisper`."""

import contextlib
import http.server
import json
import os
import socket
import threading

import pytest
import torch

import workbench as wb
from tests.helpers import assert_near, need, never_rewinding
from tests.speech import SAMPLES, random_whisper


@pytest.fixture(scope="module")
def theirs():
    transformers = need("transformers")
    sizes = {"d_model": 16, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 2}
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=4)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


@pytest.mark.parametrize("layout", ["whole", "shards", "bin"])
@torch.no_grad()
def test_a_folder_gives_transformers_logits(theirs, tmp_path, layout):
    theirs.save_pretrained(tmp_path, max_shard_size="100KB" if layout == "shards" else "1GB")
    if layout == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    mel, tokens, state = torch.randn(1, 80, 3000), torch.randint(50000, (1, 9)), torch.get_rng_state()
    with never_rewinding():
        ours = wb.load_whisper(tmp_path, "cpu")
    assert torch.equal(torch.get_rng_state(), state)
    assert_near(ours(mel, tokens), theirs(mel, decoder_input_ids=tokens).logits, 1e-4)


@pytest.mark.parametrize(("listed", "count"), [([[0, 3], [1, 0]], 2), ([[1, 0], [31, 7]], 4), (None, 4)])
def test_listed_heads_are_used_if_the_model_has_them(theirs, tmp_path, listed, count):
    theirs.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": listed}))
    found = wb.load_whisper(str(tmp_path)).alignment_heads.indices().T.tolist()
    assert found == (listed if count == 2 else [[1, head] for head in range(4)])


def test_the_real_tiny_has_whispers_own_heads(tiny):
    expected = random_whisper(n_text_layer=4, n_text_head=6, n_text_state=36)
    expected.set_alignment_heads(need("whisper")._ALIGNMENT_HEADS["tiny"])
    assert torch.equal(tiny.alignment_heads.to_dense(), expected.alignment_heads.to_dense())


def test_openais_file_by_path_and_from_its_own_cache(tmp_path, monkeypatch):
    model, path = random_whisper(), tmp_path / "whisper/large-v3-turbo.pt"
    path.parent.mkdir()
    torch.save({"dims": vars(model.dims), "model_state_dict": model.half().state_dict()}, path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in (path, str(path), "turbo"):
        torch.testing.assert_close(wb.load_whisper(name, "cpu").state_dict(), model.float().state_dict())


@pytest.mark.parametrize("name", ["model.pt", "pytorch_model.bin"])
def test_code_in_a_checkpoint_is_not_run(theirs, tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    theirs.config.save_pretrained(tmp_path)
    torch.save({"dims": Trap()}, tmp_path / name)
    with pytest.raises(ValueError, match="code in a checkpoint is never run"):
        wb.load_whisper(tmp_path / name if name.endswith(".pt") else tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_is_not_a_whisper_is_named(theirs, tmp_path):
    def refused(name, kind, message):
        with pytest.raises(kind, match=message):
            wb.load_whisper(name)

    refused("bsae", FileNotFoundError, "'bsae' is not a file.*tiny, base")
    refused("models/lost.pt", FileNotFoundError, "is not a file")
    refused(tmp_path, FileNotFoundError, "has no config.json")
    theirs.config.save_pretrained(tmp_path)
    refused(tmp_path, FileNotFoundError, "neither model.safetensors")
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    refused(tmp_path, ValueError, "model.safetensors is damaged")
    need("safetensors.torch").save_file({"a": torch.ones(1)}, tmp_path / "model.safetensors")
    refused(tmp_path, ValueError, "does not hold a whole Whisper")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    refused(tmp_path, ValueError, "is not a Whisper")


def put_in_cache(model, folder, name):
    """With one optional file missing, which the client will ask the hub for."""
    cache, commit = folder / f"hub/models--someone--{name}", "a" * 40
    model.save_pretrained(cache / "snapshots" / commit)
    (cache / "snapshots" / commit / "generation_config.json").unlink()
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)


def test_with_no_network_the_cache_serves_and_else_it_says_what_to_do(theirs, tmp_path, python):
    put_in_cache(theirs, tmp_path, "tuned")
    script = """
        import time, workbench as wb
        time.sleep = lambda seconds: None  # the hub's client waits between its retries
        print("layers:", wb.load_whisper("someone/tuned").dims.n_text_layer)
        try:
            wb.load_whisper("base")
        except ConnectionError as error:
            print(error)
    """
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        places = {"HF_HUB_CACHE": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path)}
        printed = python(script, HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}", **places)
    assert "layers: 2" in printed
    assert "openai/whisper-base is neither a folder nor in the cache, and Hugging Face cannot be reached" in printed


@contextlib.contextmanager
def refusing_hub():
    """Answers as the repository's name says: someone/403-GatedRepo-x gets that status and that error code."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, code, _ = self.path.split("/")[2].split("-") if "/someone/" in self.path else ("404", "None", "")
            self.send_response(int(status))
            if code != "None":
                self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_when_the_hub_refuses_the_cache_serves_and_else_the_refusal_is_named(theirs, tmp_path, python):
    refusals = {
        "401-GatedRepo": "PermissionError someone/401-GatedRepo-new is gated",
        "403-GatedRepo": "PermissionError someone/403-GatedRepo-new is gated",
        "403-None": "PermissionError someone/403-None-new is not in the cache, and Hugging Face refuses it (HTTP 403)",
        "401-RepoNotFound": "FileNotFoundError someone/401-RepoNotFound-new is neither on this disk nor on Hugging",
    }
    for name in refusals:
        put_in_cache(theirs, tmp_path, f"{name}-cached")
    script = f"""
        import workbench as wb
        for name in {list(refusals)}:
            print("layers:", wb.load_whisper(f"someone/{{name}}-cached").dims.n_text_layer)
            try:
                wb.load_whisper(f"someone/{{name}}-new")
            except OSError as error:
                print(type(error).__name__, error)
    """
    with refusing_hub() as address:
        printed = python(script, HF_ENDPOINT=address, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE=None)
    assert printed.count("layers: 2") == len(refusals)
    assert [message for message in refusals.values() if message not in printed] == [], printed


@pytest.mark.parametrize("share", [0, 0.5])
def test_half_a_download_of_openais_does_not_block_that_size(tiny, tmp_path, monkeypatch, share):
    model, path = random_whisper(), tmp_path / "whisper/tiny.pt"
    path.parent.mkdir()
    torch.save({"dims": vars(model.dims), "model_state_dict": model.state_dict()}, path)
    os.truncate(path, size := int(share * path.stat().st_size))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.warns(RuntimeWarning, match=r"taking tiny from Hugging Face, as .*tiny\.pt is damaged"):
        assert wb.load_whisper("tiny").dims == tiny.dims
    assert path.stat().st_size == size


@pytest.mark.parametrize(
    ("stock", "added", "mels", "file", "content"),
    [
        (51864, 1, 80, "generation_config.json", {"no_timestamps_token_id": 50362}),
        (51864, 7, 80, "added_tokens.json", {"<|notimestamps|>": 50362}),
        (51865, 1, 80, "generation_config.json", {"no_timestamps_token_id": 50363}),
        (51865, 1, 80, "generation_config.json", {}),
        (51864, 1, 80, "tokenizer.json", {"added_tokens": [{"id": 50362, "content": "<|notimestamps|>"}]}),
        (51866, 300, 128, "generation_config.json", {"no_timestamps_token_id": 50363}),
    ],
)
@torch.no_grad()
def test_added_tokens_leave_the_special_ones_in_place(theirs, tmp_path, stock, added, mels, file, content):
    config = type(theirs.config)(**theirs.config.to_dict() | {"vocab_size": stock + added, "num_mel_bins": mels})
    (tuned := type(theirs)(config).eval()).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    ours = wb.load_whisper(tmp_path, "cpu")
    assert (ours.is_multilingual, ours.num_languages) == (stock > 51864, 99 + (stock > 51865))
    mel, tokens = torch.randn(1, mels, 3000), torch.randint(stock - 2, stock + added, (1, 9))
    assert_near(ours(mel, tokens), tuned(mel, decoder_input_ids=tokens).logits, 1e-4)


def test_the_real_tiny_with_a_token_added_transcribes_as_before(tiny, tmp_path):
    weights = tiny.state_dict()
    embedding = weights["decoder.token_embedding.weight"]
    weights["decoder.token_embedding.weight"] = torch.cat([embedding, embedding.mean(0, keepdim=True)])
    torch.save({"dims": vars(tiny.dims) | {"n_vocab": 51866}, "model_state_dict": weights}, tmp_path / "tuned.pt")
    tuned = wb.load_whisper(tmp_path / "tuned.pt")
    found, expected = (
        need("whisper").transcribe(each, SAMPLES, fp16=False, temperature=0)["text"] for each in (tuned, tiny)
    )
    assert found == expected != ""
